"""A digest of what rows hold, whatever file they came from and however they are tokenized."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

from fp8lora.data.chat.weights import SHAREGPT_WEIGHT
from fp8lora.data.rows import Row

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def rows_fingerprint(rows: Iterable[Row]) -> str:
    """Checkpoints hold this, so it must stay the same from release to release."""
    digest = hashlib.sha256()
    for row in rows:
        # A table gives each row the columns of all the others.
        cells = {column: cell for column, cell in row.items() if cell is not None}
        digest.update(json.dumps(stable_form(cells)).encode())
    return digest.hexdigest()


def stable_form(value: Any) -> Any:
    """JSON that stands for `value` in any process: no addresses, and no order of hashes."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        keys = (key for key in sorted(value, key=str) if key != SHAREGPT_WEIGHT)
        return {str(key): stable_form(value[key]) for key in keys}
    if isinstance(value, Set):
        return sorted(map(stable_form, value), key=str)
    if isinstance(value, list | tuple):
        return [stable_form(item) for item in value]
    if hasattr(value, "tolist"):
        return stable_form(value.tolist())
    return _ADDRESS.sub("", repr(value))
