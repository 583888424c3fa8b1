"""Writes a model directory shard by shard, so that it appears whole or not at all."""

import dataclasses
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from fp8lora.checkpoint.report import ExportReport
from fp8lora.checkpoint.source import Source
from fp8lora.guards.disk import flush, flush_tree, move_files, writing

SHARD_BYTES = 2**30  # one shard is held in memory at a time

TOKENIZER_FILES = (
    *("tokenizer*.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.*", "tekken.json"),
)
PROCESSOR_FILES = "*processor_config.json"  # for images, video and sound
_LICENCE_FILES = ("LICENSE*", "NOTICE*", "USE_POLICY*")


def check_destination(path: str | os.PathLike[str]) -> Path:
    destination = Path(path).expanduser().resolve()
    if destination.exists() and not _is_empty_directory(destination):
        raise FileExistsError(f"{path} already exists, and is never overwritten; choose a new path")
    return destination


def _is_empty_directory(path: Path) -> bool:
    """A new file system has a lost+found, and a writer that was killed leaves its staging."""
    return path.is_dir() and all(
        entry.name == "lost+found" or entry.match(".*.partial") for entry in path.iterdir()
    )


@contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a hidden directory, whose files appear at `path` once all are on disk."""
    destination = check_destination(path)
    # A directory that exists may be a mount point, which no rename can replace or enter.
    exists = destination.exists()
    name = f".{destination.name}.{uuid.uuid4().hex[:8]}.partial"
    staging = (destination if exists else destination.parent) / name
    staging.mkdir(parents=True)
    try:
        with writing(destination):
            yield staging
            if exists:
                move_files(staging, check_destination(path))
            else:
                flush_tree(staging)
                staging.rename(destination)  # It fails, harmlessly, if another writer was faster.
                flush(destination.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_json(path: Path, value: dict[str, Any], *, sort_keys: bool = False) -> None:
    text = json.dumps(value, indent=2, default=str, sort_keys=sort_keys)
    path.write_text(text + "\n", encoding="utf-8")


def write_report(directory: Path, report: ExportReport) -> None:
    write_json(directory / "export_report.json", {"version": 1, **dataclasses.asdict(report)})


def write_shards(directory: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def write_pending() -> None:
        save_file(pending, directory / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > shard_bytes:
            write_pending()
            pending_bytes = 0
        # A copy, since safetensors refuses views that share a buffer, as packed weights do.
        pending[name] = tensor.detach().to("cpu", copy=True).contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_pending()

    weight_map = {}
    for index, names in enumerate(shards):
        numbering = f"-{index + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = (directory / str(index)).rename(directory / f"model{numbering}.safetensors")
        file.chmod(directory.stat().st_mode & 0o666)  # safetensors makes its files private
        weight_map.update(dict.fromkeys(names, file.name))
    if len(shards) > 1:
        contents = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        write_json(directory / "model.safetensors.index.json", contents)


def copy_companions(
    source: Source, directory: Path, *, with_tokenizer: bool = True, with_code: bool = False
) -> None:
    """Copies the tokenizer, processors and licence; and the code of a model that has its own."""
    patterns = [*_LICENCE_FILES, PROCESSOR_FILES, *(TOKENIZER_FILES if with_tokenizer else ())]
    for file in source.matching([*patterns, "*.py"] if with_code else patterns):
        shutil.copyfile(file, directory / file.name)
