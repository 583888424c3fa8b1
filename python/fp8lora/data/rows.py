"""A row of training data, and what counts as one whatever its source."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from typing import Any

from fp8lora.data.chat import sharegpt
from fp8lora.data.chat.weights import CHAT_COLUMNS
from fp8lora.data.files import arrow
from fp8lora.data.files.literals import parse_objects
from fp8lora.guards.nesting import nests_deeper_than

logger = logging.getLogger(__name__)

KNOWN_COLUMNS = (*CHAT_COLUMNS, "text", "answer")
TEMPLATE_COLUMNS = (*CHAT_COLUMNS, "tools", "documents", "chat_template_kwargs")
SHAREGPT_COLUMN = "conversations"
MAX_NESTING = 64

_SCHEMA_KEYS = {"function", "parameters", "properties", "items"}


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


class RowWarnings:
    """Warns of the first row with each kind of problem, since thousands may share it."""

    def __init__(self) -> None:
        self._kinds: set[Hashable] = set()

    def __call__(self, row: Row, problem: str, kind: Hashable = None) -> None:
        if (kind := kind or problem) not in self._kinds:
            self._kinds.add(kind)
            logger.warning("%s: %s. Later rows like it are not listed.", row.origin, problem)


def is_gap(value: Any) -> bool:
    """pandas has NaN for no value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_list_of(value: Any, fits: Callable[[Any], bool]) -> bool:
    """An empty list is of nothing."""
    return isinstance(value, list) and bool(value) and all(map(fits, value))


def is_token_ids(value: Any) -> bool:
    return is_list_of(value, lambda item: type(item) is int)


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of chat messages. A message that calls a tool needs no content."""
    return is_list_of(
        value,
        lambda m: isinstance(m, dict) and "role" in m and ("content" in m or "tool_calls" in m),
    )


def column_name(name: str, rename: Mapping[str, str]) -> str:
    """Known and renamed columns match in any letter case. Others keep their spelling."""
    name = name.strip()
    for old, new in rename.items():
        if old.casefold() == name.casefold():
            return new
    return name.casefold() if name.casefold() in KNOWN_COLUMNS else name


def make_rows(
    records: Iterable[tuple[str, Any]], rename: Mapping[str, str], schema: Any = None
) -> list[Row]:
    """The rows of records and their origins. `schema` is Arrow's, if they came out of it."""
    rows, made = [], []
    kinds = {column_name(field.name, rename): field.type for field in schema or ()}
    for origin, value in records:
        if not isinstance(value, Row):
            made.append(value := _make_row(value, origin, rename, kinds))
        rows.append(value)
    for column in TEMPLATE_COLUMNS if schema is None else ():
        arrow.drop_padding([row.get(column) for row in made])
    return rows


def rows_in_memory(dataset: Any, name: str, rename: Mapping[str, str] | None = None) -> list[Row]:
    """The rows of a list, a `datasets.Dataset`, a DataFrame or any other sized collection."""
    if hasattr(dataset, "iterrows"):  # Iterating over a DataFrame gives its columns' names.
        dataset = dataset.to_dict("records")
    if isinstance(dataset, Mapping):
        raise DataError(
            f"{name} is a mapping with keys {list(dataset)[:8]}: pass one split, or a list of rows"
        )
    if not (isinstance(dataset, Sized) and isinstance(dataset, Iterable)):
        raise DataError(
            f"{name} must be a list, a Dataset or a file's path, not {type(dataset).__name__}. "
            "Take the rows you want from a stream first, as in list(stream.take(n))"
        )
    schema = getattr(getattr(dataset, "features", None), "arrow_schema", None)
    rows = make_rows(
        ((f"{name}[{i}]", value) for i, value in enumerate(dataset)), rename or {}, schema
    )
    if not rows:
        raise DataError(f"{name} has no rows")
    return rows


def _make_row(value: Any, origin: str, rename: Mapping[str, str], kinds: Mapping[str, Any]) -> Row:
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
        if name in kinds and name in TEMPLATE_COLUMNS:
            cell = arrow.restored(cell, kinds[name], drop_nulls=True, parse_json=False)
        row[name] = cell
    _parse_json_columns(row)
    if nests_deeper_than(row, MAX_NESTING):
        raise row.error(f"values are nested more than {MAX_NESTING} levels deep")
    for name in row.keys() & {*TEMPLATE_COLUMNS, "text"}:
        row[name] = None if is_gap(row[name]) else _plain_copy(row[name])
    _read_conversation(row, kinds)
    if isinstance(row.get("tools"), list):
        row["tools"] = [_with_parsed_schemas(tool) for tool in row["tools"]]
    return row


def _read_conversation(row: Row, kinds: Mapping[str, Any]) -> None:
    """Takes ShareGPT's column for `messages` in a row with nothing else to train on."""
    column = next((name for name in row if name.casefold() == SHAREGPT_COLUMN), None)
    if row.keys() & set(KNOWN_COLUMNS) - {"answer"}:
        column = None
    if column:
        cell = row.pop(column)
        if column in kinds:
            cell = arrow.restored(cell, kinds[column], drop_nulls=True, parse_json=False)
        row["messages"] = _plain_copy(parse_objects(cell) or cell)
    for name in CHAT_COLUMNS:
        if is_list_of(row.get(name), sharegpt.is_turn):
            try:
                row[name] = sharegpt.as_messages(row[name])
            except ValueError as error:
                raise row.error(str(error)) from None
    system = column and system_text(row)
    if system and is_chat(row["messages"]) and row["messages"][0]["role"] != "system":
        row["messages"].insert(0, {"role": "system", "content": system})


def system_text(row: Row) -> str | None:
    """ShareGPT's and Anthropic's rows have their system prompt in a column of its own."""
    text = row.get("system")
    return text if isinstance(text, str) and text.strip() else None


def _parse_json_columns(row: Row) -> None:
    """Tables often hold a nested value as text, since its shape differs from row to row."""
    for name in ("messages", "tools", "chat_template_kwargs"):
        if (parsed := parse_objects(row.get(name))) is not None:
            row[name] = parsed
    # A completion may be meant as JSON, unless its prompt was stored that way too.
    for name in ("prompt", "completion"):
        if not is_chat(parsed := parse_objects(row.get(name))):
            break
        row[name] = parsed


def _with_parsed_schemas(schema: Any, depth: int = 0, *, of_names: bool = False) -> Any:
    """Parts of a tool's schema are often JSON text, where only an object has any meaning."""
    if not isinstance(schema, dict) or depth > MAX_NESTING:
        return schema
    parsed = dict(schema)
    for key in schema if of_names else schema.keys() & _SCHEMA_KEYS:
        part = {} if schema[key] == "{}" else parse_objects(schema[key]) or schema[key]
        is_names = key == "properties" and not of_names
        parsed[key] = _with_parsed_schemas(part, depth + 1, of_names=is_names)
    return parsed


def _plain_copy(value: Any) -> Any:
    """Lists for pandas' arrays. It is a copy, so that cleaning it leaves the caller's alone."""
    if isinstance(value, Mapping):
        return {key: _plain_copy(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(part) for part in value]
    return _plain_copy(value.tolist()) if hasattr(value, "tolist") else value
