"""A row of training data, and what counts as one whatever its source."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from fp8lora.nesting import nests_deeper_than

KNOWN_COLUMNS = ("prompt", "completion", "messages", "text", "answer")
MAX_NESTING = 64


class DataError(ValueError):
    """Training data that cannot be used. The message says where it is, and why."""


class Row(dict[str, Any]):
    """Values by column. `origin` ("train.csv, line 7") is how an error points at the row."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        super().__init__(values)
        self.origin = origin

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.origin}: {problem}")

    def require(self, column: str) -> Any:
        if column not in self:
            raise self.error(f"there is no {column!r} column, only {list(self)}")
        value = self[column]
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            raise self.error(f"{column!r} is empty")
        return value


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def column_name(name: str, rename: Mapping[str, str]) -> str:
    """Known and renamed columns match in any letter case. Others keep their spelling."""
    name = name.strip()
    for old, new in rename.items():
        if old.casefold() == name.casefold():
            return new
    return name.casefold() if name.casefold() in KNOWN_COLUMNS else name


def make_row(value: Any, origin: str, rename: Mapping[str, str]) -> Row:
    """A mapping is a row as it is. A bare string or list of messages is a row's prompt."""
    if isinstance(value, str | list):
        value = {"prompt": value}
    if not isinstance(value, Mapping):
        raise DataError(f"{origin}: expected an object with named columns, found {value!r:.60}")
    row = Row({}, origin)
    for key, cell in value.items():
        name = column_name(str(key), rename)
        if name in row:
            raise row.error(f"two columns are both named {name!r}")
        row[name] = cell
    if nests_deeper_than(row, MAX_NESTING):
        raise row.error(f"values are nested more than {MAX_NESTING} levels deep")
    return row


def rows_in_memory(dataset: Any, name: str) -> list[Row]:
    """The rows of a list, a `datasets.Dataset` or any other sized collection."""
    if isinstance(dataset, Mapping):
        raise DataError(
            f"{name} is a mapping with keys {list(dataset)[:8]}: pass one split, or a list of rows"
        )
    if not (isinstance(dataset, Sized) and isinstance(dataset, Iterable)):
        raise DataError(
            f"{name} must be a list, a Dataset or a file's path, not {type(dataset).__name__}. "
            "Take the rows you want from a stream first, as in list(stream.take(n))"
        )
    rows = [
        value if isinstance(value, Row) else make_row(value, f"{name}[{index}]", {})
        for index, value in enumerate(dataset)
    ]
    if not rows:
        raise DataError(f"{name} has no rows")
    return rows
