"""Records of JSON or JSON Lines text. The content decides which, since names often mislead."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fp8lora.data.rows import KNOWN_COLUMNS, MAX_NESTING, DataError, is_chat, is_token_ids

# Files joined with `cat` have byte-order marks between their lines.
_GAP = re.compile(r"[\s\ufeff]*")


def json_records(text: str, source: str) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in `source`."""
    documents = list(_documents(text, source))
    if len(documents) == 1 and (table := _as_table(documents[0][1])) is not None:
        for number, value in enumerate(table, start=1):
            yield f"{source}, item {number}", value
    else:
        for line, value in documents:
            yield f"{source}, line {line}", value


def _documents(text: str, source: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = text[max(start, error.pos - 20) : error.pos + 20]
            begun = "" if error.lineno == line else f" in the value that begins on line {line}"
            raise DataError(
                f"{source}, line {error.lineno}, column {error.colno}: "
                f"invalid JSON{begun}: {error.msg}, near {near!r}"
            ) from None
        except RecursionError:
            raise DataError(
                f"{source}, line {line}: values are nested more than {MAX_NESTING} levels deep"
            ) from None
        except ValueError as error:
            raise DataError(f"{source}, line {line}: {error}") from None
        yield line, value


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object")
    return values


def _as_table(document: Any) -> list[Any] | None:
    """The records of a file that is one JSON value, or None if that value is itself a record."""
    if isinstance(document, list):
        return None if is_chat(document) else document
    if not isinstance(document, dict) or not document:
        return None
    columns = list(document.values())
    if all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        # What pandas writes by default: {"prompt": {"0": ..., "1": ...}}.
        return [{name: cells[key] for name, cells in document.items()} for key in columns[0]]
    if not any(key.strip().casefold() in KNOWN_COLUMNS for key in document):
        # A wrapper, as in {"version": 2, "data": [{...}, ...]}.
        tables = [c for c in columns if c and isinstance(c, list) and isinstance(c[0], dict)]
        if len(tables) == 1 and not is_chat(tables[0]):
            return tables[0]
    is_tokenized = is_token_ids(document.get("prompt"))
    if not is_tokenized and all(_is_column(c) and len(c) == len(columns[0]) for c in columns):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not is_chat(value)
