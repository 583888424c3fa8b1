"""Writing files so that they survive a crash, and so that a failure says where it happened."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MARKS_A_MODEL = ("adapter_config.json", "config.json")


def flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flush_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        flush(path)


def move_files(scratch: Path, folder: Path) -> None:
    """Moves whole files, and last those that mark `folder` as a model."""
    flush_tree(scratch)
    files = [path for path in scratch.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda file: file.name in _MARKS_A_MODEL):
        target = folder / path.relative_to(scratch)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    flush(folder)


@contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Makes a failed write, such as to a full disk, an `OSError` that names `destination`."""
    try:
        yield
    except Exception as error:
        code = error.errno if isinstance(error, OSError) and not error.filename else None
        # safetensors and tokenizers raise their own types, with Rust's wording.
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            code = int(match[1])
        if code is None:
            raise
        raise OSError(code, os.strerror(code), str(destination)) from error
