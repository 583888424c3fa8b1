"""The lengths of a GRPO step's sequences, and their reward."""

import random
from typing import Any, NamedTuple


class Lengths(NamedTuple):
    prompt: int
    generations: int
    completions: list[int]  # one group after another


def arbitrary_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It leaves no group with equal rewards, which a trainer would skip."""
    return [float(sum(ids)) for ids in completion_ids]


def _long_tailed() -> list[int]:
    draw = random.Random(0)
    return [min(4096, max(16, int(800 * draw.lognormvariate(0, 0.8)))) for _ in range(64)]


WORKLOADS = {
    "equal": Lengths(256, 8, [512] * 64),
    "long-tailed": Lengths(256, 8, _long_tailed()),
    # A group needs a second completion to have advantages.
    "128k": Lengths(256, 2, [2**17 - 256, 16]),
}
