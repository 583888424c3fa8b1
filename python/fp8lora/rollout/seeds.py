"""Seeds that are pure functions of what they are for."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np


def request_seeds(prompts: Iterable[Sequence[int]], seed: int) -> list[int]:
    """One for each prompt, whatever other prompts there are. Repeats of a prompt are numbered."""
    seeds, repeats = [], Counter[int]()
    for prompt in prompts:
        first = mixed(seed, *prompt)
        seeds.append(mixed(first, repeats[first]))
        repeats[first] += 1
    return seeds


def mixed(seed: int, *numbers: int) -> int:
    """A 62-bit seed, unrelated to that of any other arguments."""
    data = f"{seed} ".encode() + np.array(numbers, dtype="<i8").tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little") >> 2
