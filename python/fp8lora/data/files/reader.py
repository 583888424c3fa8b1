"""Reads a data file into rows: its format, its encoding and its size limit."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fp8lora.data.files import arrow
from fp8lora.data.files.delimited import delimited_records
from fp8lora.data.files.json_text import json_records
from fp8lora.data.rows import DataError, Row, make_rows, rows_in_memory

MAX_BYTES = 4 << 30  # Rows are held in memory.

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITED_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")


def read_rows(
    path: str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> list[Row]:
    """Reads a JSON Lines, JSON, CSV, TSV or Parquet file as a list of dictionaries.

    `rename` maps the file's column names to ours, as in `{"question": "prompt"}`. `encoding` is
    needed only for text that is not UTF-8 and has no byte-order mark.
    """
    path, rename = Path(os.path.expanduser(path)), rename or {}
    if not path.is_file():
        raise DataError(f"{path} is a folder, not a file" if path.is_dir() else f"no file {path}")
    suffix, schema = path.suffix.lower(), None
    records: Iterable[tuple[str, Any]]
    if suffix in _JSON_SUFFIXES:
        records = json_records(read_text(path, encoding), str(path))
    elif suffix in _DELIMITED_SUFFIXES:
        text = read_text(path, encoding)
        records = delimited_records(text, str(path), rename, is_tsv=suffix == ".tsv")
    elif suffix in _PARQUET_SUFFIXES:
        records, schema = _parquet_records(path)
    else:
        known = ", ".join(_JSON_SUFFIXES + _DELIMITED_SUFFIXES + _PARQUET_SUFFIXES)
        raise DataError(f"{path}: cannot tell the format. The name must end in one of {known}")
    rows = make_rows(records, rename, schema)
    if not rows:
        raise DataError(f"{path} has no rows")
    return rows


def load_rows(source: Any, name: str) -> list[Row]:
    """The rows of whatever a trainer was given as `name`: a path, a list or a dataset."""
    if isinstance(source, str | os.PathLike):
        return read_rows(source)
    return rows_in_memory(source, name)


def read_text(path: Path, encoding: str | None = None, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with no byte-order mark and every line ending in a line feed."""
    _check_size(path, path.stat().st_size, max_bytes)
    raw = path.read_bytes()
    marked = json.detect_encoding(raw)
    encoding = marked if marked in _MARKED_ENCODINGS else encoding or "utf-8"
    advice = "Save it as UTF-8, or name its encoding (Excel on Windows often writes cp1252)"
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise DataError(f"{encoding!r} is not the name of a text encoding") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not {encoding} text. {advice}") from None
    if "\0" in text:
        raise DataError(f"{path} has NUL bytes, so it is binary or unmarked UTF-16. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parquet_records(path: Path) -> tuple[list[tuple[str, Any]], Any]:
    """Each record with its place, and their Arrow schema."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            # Run-length encoding can hide any number of rows in a few bytes.
            size = sum(max(group.total_byte_size, 64 * group.num_rows) for group in groups)
            _check_size(path, size, MAX_BYTES)
            table = file.read()
            values = table.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{path} is not a whole Parquet file: {error}") from None
    records, kind = [], pyarrow.struct(table.schema)
    for number, value in enumerate(values, start=1):
        origin = f"{path}, row {number}"
        try:
            value = arrow.restored(value, kind, drop_nulls=False, parse_json=True)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{origin}: a JSON column holds invalid JSON: {error}") from None
        if any(cell is not None for cell in value.values()):
            records.append((origin, value))
    return records, table.schema


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        bits, unit = (20, "MiB") if limit >> 20 else (10, "KiB")
        held = math.ceil(size / 2**bits)
        raise DataError(f"{path} holds {held} {unit}, and the limit is {limit >> bits} {unit}")
