"""The lengths of a GRPO step's sequences."""

import random
from typing import NamedTuple


class Lengths(NamedTuple):
    prompt: int
    generations: int
    completions: list[int]  # one group after another


def _long_tailed() -> list[int]:
    draw = random.Random(0)
    return [min(4096, max(16, int(800 * draw.lognormvariate(0, 0.8)))) for _ in range(64)]


WORKLOADS = {
    "equal": Lengths(256, 8, [512] * 64),
    "long-tailed": Lengths(256, 8, _long_tailed()),
    # A group needs a second completion to have advantages.
    "128k": Lengths(256, 2, [2**17 - 256, 16]),
}
