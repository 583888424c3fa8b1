"""The lengths of a GRPO step's sequences, and their reward."""

import random
from typing import Any, NamedTuple


class Lengths(NamedTuple):
    prompt: int
    generations: int
    completions: list[int]  # one group after another

    @property
    def prompts(self) -> int:
        return len(self.completions) // self.generations

    @property
    def longest(self) -> int:
        return self.prompt + max(self.completions)

    def most_cached(self, spare: int) -> int:
        """Tokens at the fullest moment, with each prompt stored once, and `spare` a sequence."""
        ends = enumerate(sorted(self.completions, reverse=True), start=1)
        return self.prompts * self.prompt + max(alive * (end + spare) for alive, end in ends)

    def shrunk(self, factor: int) -> "Lengths":
        """For a trial on a CPU."""
        completions = [max(2, length // factor) for length in self.completions[:4]]
        return Lengths(max(16, self.prompt // factor), min(2, self.generations), completions)


def arbitrary_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It leaves no group with equal rewards, which a trainer would skip."""
    return [float(sum(ids)) for ids in completion_ids]


def _lognormal(count: int, median: int, sigma: float, longest: int) -> list[int]:
    draw = random.Random(0)
    lengths = (int(median * draw.lognormvariate(0, sigma)) for _ in range(count))
    return [min(longest, max(16, length)) for length in lengths]


WORKLOADS = {
    "equal": Lengths(256, 8, [512] * 64),
    "long-tailed": Lengths(256, 8, _lognormal(64, 800, 0.8, 4096)),
    "wide": Lengths(256, 8, _lognormal(256, 400, 0.6, 1024)),
    "reasoning": Lengths(256, 8, _lognormal(32, 3000, 0.6, 8192)),
    "documents": Lengths(8192, 8, [256] * 32),
    # A group needs a second completion to have advantages.
    "128k": Lengths(256, 2, [2**17 - 256, 16]),
}

# Sequences x their keys, which reach that number halfway through the steps that are timed.
DECODED = 128
CONTEXTS = {
    f"{batch}x{keys}{'-shared' * (group > 1)}": Lengths(
        keys - DECODED // 2, group, [DECODED] * batch
    )
    for batch, keys, group in [
        (8, 512, 1),
        (64, 384, 1),
        (64, 512, 1),
        (256, 400, 1),
        (256, 700, 1),
        (64, 3400, 1),
        (1, 16000, 1),
        (8, 16000, 1),
        (64, 8256, 8),
    ]
}
