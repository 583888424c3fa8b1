"""Data that nests, as JSON does: how deep it goes, and the texts in it."""

from collections.abc import Callable, Mapping
from typing import Any


def nests_deeper_than(value: dict[str, Any], levels: int) -> bool:
    """`value` is itself the first level. It does not recurse, so any depth is safe."""
    level: list[Any] = [value]
    for _ in range(levels):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for node in members for child in node if isinstance(child, (dict, list))]
        if not level:
            return False
    return True


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A copy of `value` with every text changed, a mapping's keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_texts(change, key): map_texts(change, part) for key, part in value.items()}
    return [map_texts(change, part) for part in value] if isinstance(value, list) else value
