"""How far sequences agree."""

from collections.abc import Sequence
from typing import Any


def common_length(*sequences: Sequence[Any]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, items in columns if len(set(items)) > 1), min(map(len, sequences)))
