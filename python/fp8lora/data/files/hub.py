"""Rows from the Hugging Face Hub, through `datasets`."""

import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path

from fp8lora.data.rows import DataError, Row, rows_in_memory

PREFIX = "hf:"
MAX_ROWS = 20_000_000  # They are held in memory.

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_LIKE_A_SUFFIX = re.compile(r"\.[a-z]\w*", re.IGNORECASE)


def hub_name(source: str) -> str | None:
    """The Hub name that `source` is, unless it could be a file's name, even a mistyped one."""
    if source.startswith(PREFIX):
        if not _NAME.fullmatch(name := source.removeprefix(PREFIX)):
            raise DataError(f"{source} is not of the form {PREFIX}OWNER/NAME")
        return name
    path = Path(source)
    is_like_a_file = _LIKE_A_SUFFIX.fullmatch(path.suffix)
    return (
        source if _NAME.fullmatch(source) and not (is_like_a_file or path.parent.exists()) else None
    )


def hub_rows(name: str, config: str | None, split: str, rename: Mapping[str, str]) -> list[Row]:
    if importlib.util.find_spec("datasets") is None:
        raise ModuleNotFoundError(
            f"there is no file {name}, and the Hub needs: pip install 'fp8lora[datasets]'"
        )
    import datasets

    try:
        dataset = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # Each step, from the request to the parser, has its own kinds.
        raise DataError(f"cannot load split {split!r} of {name} from the Hub: {error}") from error
    if len(dataset) > MAX_ROWS:
        raise DataError(
            f"{name} has {len(dataset)} rows, and the limit is {MAX_ROWS}. Take a part, with a "
            f"split such as '{split}[:100000]'"
        )
    return rows_in_memory(dataset, f"{name}, {split}", rename)
