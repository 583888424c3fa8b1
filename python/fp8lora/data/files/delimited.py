"""Records of CSV or TSV text, as spreadsheets save it. Cells stay text, so "007" is not 7."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from fp8lora.data.chat.weights import CHAT_COLUMNS
from fp8lora.data.files.literals import parse_objects
from fp8lora.data.rows import KNOWN_COLUMNS, SHAREGPT_COLUMN, DataError, column_name, is_chat

logger = logging.getLogger(__name__)

MAX_CELL_CHARACTERS = 16 << 20
MAX_TITLE_LINES = 50

_SEPARATORS = ",;\t|"
_HEADINGS = (*KNOWN_COLUMNS, SHAREGPT_COLUMN)
_LOOKS_LIKE_CHAT = re.compile(r"""\s*\[\s*'?\{\s*["'](role|content)["']\s*:""")
_ENCODED_PARTS = re.compile(r'\[\{"type":"(text|image|audio|video)')


def delimited_records(
    text: str, source: str, rename: Mapping[str, str], *, is_tsv: bool
) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in `source`."""
    lines = io.StringIO(text).readlines()
    with _long_cells():
        header_line, separator, header = _find_header(lines, source, rename, is_tsv)
        records = list(_split(lines, header_line + 1, separator, source))
    if any(line.strip(f"{_SEPARATORS} \n") not in ("", "sep=") for line in lines[:header_line]):
        logger.warning(
            "%s: the header is on line %d, so skipping what is above.", source, header_line + 1
        )
    names = [column_name(cell, rename) for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise DataError(f"{source}, line {header_line + 1}: two columns are named {name!r}")
    width = max(index for index, name in enumerate(names) if name) + 1
    for origin, cells, raw_lines in records:
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise DataError(
                f"{origin}: {len(cells)} cells under a header of {width}. "
                f"A cell that holds {separator!r} or a line break must be in double quotes"
            )
        if is_tsv and separator == "\t":
            _refuse_merged_rows(cells, raw_lines, width, origin)
        # An unnamed column before the last named one is a margin, or pandas' index.
        named = ((raw, n, cell) for raw, n, cell in zip(header, names, cells, strict=False) if n)
        yield origin, {raw: _cell_value(name, cell, origin) for raw, name, cell in named}


def _find_header(
    lines: list[str], source: str, rename: Mapping[str, str], is_tsv: bool
) -> tuple[int, str, list[str]]:
    """The first line to name a known column, and the separator under which it does."""
    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        readings = []
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                cells: list[str] = next(_reader([line], separator, padded=True), [])
                if any(column_name(cell, rename).casefold() in _HEADINGS for cell in cells):
                    readings.append((index, separator, cells))
        if readings:
            # A header of one column shows no separator, so the file's name decides.
            return max(readings, key=lambda r: (len(r[2]), is_tsv and r[1] == "\t"))
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        raise DataError(f"{source} has no rows")
    raise DataError(
        f"{source}: no header names any of the columns {list(KNOWN_COLUMNS)}. The first line is "
        f"{first[:80]!r}. Add a header, or rename a column, as in question=prompt"
    )


def _split(
    lines: list[str], start: int, separator: str, source: str
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields each record's origin, its cells and the lines that it was read from."""
    # A space after a separator is padding if the header has it too. Otherwise it is data:
    # completions often begin with one.
    reader = _reader(lines[start:], separator, padded=f"{separator} " in lines[start - 1])
    while True:
        first = start + reader.line_num
        origin = f"{source}, line {first + 1}"
        try:
            yield origin, next(reader), lines[first : start + reader.line_num]
        except StopIteration:
            return
        except csv.Error as error:
            raise DataError(
                f'{origin}: {error}. A quoted cell must end with ", and write " inside it as ""'
            ) from None


def _refuse_merged_rows(cells: list[str], lines: list[str], width: int, origin: str) -> None:
    """Many TSV writers never quote, so a quotation mark may be text, and each line a row."""
    if len(lines) == 1 or any(line.count("\t") + 1 < width for line in (lines[0], lines[-1])):
        return
    if not all(is_chat(parse_objects(cell)) for cell in cells if "\n" in cell):
        raise DataError(
            f'{origin}: a cell begins with ", so this and the next {len(lines) - 1} lines may be '
            "one row or several. Save the file as CSV or JSON Lines"
        )


def _reader(lines: list[str], separator: str, *, padded: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)


@contextmanager
def _long_cells() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_CELL_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _cell_value(column: str, cell: str, origin: str) -> Any:
    """Chat messages reach a cell as JSON or, from pandas and `datasets`, as Python prints them."""
    if column not in CHAT_COLUMNS:
        return cell
    value = parse_objects(cell)
    if not is_chat(value) and not _LOOKS_LIKE_CHAT.match(cell):
        return cell
    if not isinstance(value, list):
        raise DataError(
            f"{origin}: {column!r} begins like a list of chat messages, but is not JSON"
        )
    contents = (message.get("content") for message in value if isinstance(message, dict))
    if any(isinstance(content, str) and _ENCODED_PARTS.match(content) for content in contents):
        # Then the other messages' text is JSON too, and nothing in the file says so.
        raise DataError(
            f"{origin}: a message's parts were written as JSON inside its text. Save the data "
            "set as JSON Lines or Parquet"
        )
    return value
