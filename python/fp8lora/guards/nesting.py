"""The depth check that readers of rows and of checkpoints share."""

from typing import Any


def nests_deeper_than(value: dict[str, Any], levels: int) -> bool:
    """`value` is itself the first level. It does not recurse, so any depth is safe."""
    level: list[Any] = [value]
    for _ in range(levels):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for node in members for child in node if isinstance(child, dict | list)]
        if not level:
            return False
    return True
