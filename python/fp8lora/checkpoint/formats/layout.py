"""What a format's reader tells the loader, and the field checks that readers share."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fp8lora.checkpoint.source import CheckpointError

# A block's extent along each axis; None spans the whole axis.
Block = tuple[int | None, int | None]
PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)


@dataclass(frozen=True)
class Layout:
    """How one FP8 weight is scaled."""

    blocks: tuple[Block, ...]  # what the format declares; more than one only where it is silent
    activation_bound: float | None = None
    # The block size that the scales had before they were repeated for an export.
    coarse_block: tuple[int, int] | None = None


# (weight's name, the safetensors metadata) -> its layout
Describe = Callable[[str, Mapping[str, str]], Layout]


def refuse(field: str, value: Any, wanted: str) -> CheckpointError:
    return CheckpointError(f"{field} is {value!r}; fp8lora reads {wanted}")


def one_of(field: str, value: Any, allowed: Collection[str]) -> str:
    for choice in allowed:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise refuse(field, value, " or ".join(map(repr, allowed)))


def block_size(field: str, value: Any) -> tuple[int, int]:
    match value:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise refuse(field, value, "two positive integers")


def bound(field: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, int | float) and 0 < value < math.inf:
        return float(value)
    raise refuse(field, value, "a positive number")


def section(field: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise refuse(field, value, "a JSON object")
    return value
