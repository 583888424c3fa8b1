"""Undoes what Arrow does to nested values, in Parquet files and in `datasets`.

Arrow gives every object of a column the keys of all the others, as nulls, which a chat template
would print. Where it cannot do that, it stores JSON text.
"""

import json
from collections.abc import Iterator
from typing import Any


def restored(value: Any, kind: Any, *, drop_nulls: bool, parse_json: bool) -> Any:
    """The value that was stored under the Arrow type `kind`. Nulls inside JSON were meant."""
    from pyarrow import types

    def inner(part: Any, part_kind: Any) -> Any:
        return restored(part, part_kind, drop_nulls=drop_nulls, parse_json=parse_json)

    if isinstance(value, str):
        is_json = getattr(kind, "extension_name", None) == "arrow.json"
        return json.loads(value) if is_json and parse_json else value
    if isinstance(value, dict) and types.is_struct(kind):
        kinds = {field.name: field.type for field in kind}
        kept = (item for item in value.items() if item[1] is not None or not drop_nulls)
        return {key: inner(part, kinds[key]) if key in kinds else part for key, part in kept}
    if isinstance(value, list) and types.is_map(kind) and drop_nulls:
        return {key: inner(part, kind.item_type) for key, part in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [inner(part, kind.value_type) for part in value]
    return value


def drop_padding(values: list[Any], *, is_padded: bool = False) -> None:
    """Deletes Arrow's nulls from a column that has lost its types, as by `Dataset.to_json`.

    Arrow leaves all objects in one place with the same keys, some null here and not there. Any
    other null is the author's, and stays.
    """
    objects = list(_objects(values))
    if not objects or any(list(other) != list(objects[0]) for other in objects):
        return
    fields = {key: [other[key] for other in objects] for key in objects[0]}
    is_padded |= any(len({part is None for part in parts}) == 2 for parts in fields.values())
    for key, parts in fields.items():
        drop_padding(parts, is_padded=is_padded)
        for other in objects if is_padded else ():
            if other[key] is None:
                del other[key]


def _objects(values: list[Any]) -> Iterator[dict[str, Any]]:
    for value in values:
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list):
            yield from _objects(value)
