"""Seeds that are pure functions of what they are for."""

import hashlib

import numpy as np


def mixed(seed: int, *numbers: int) -> int:
    """A 62-bit seed, unrelated to that of any other arguments."""
    data = f"{seed} ".encode() + np.array(numbers, dtype="<i8").tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little") >> 2
