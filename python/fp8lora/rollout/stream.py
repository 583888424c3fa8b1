"""Sampling for callers whose next prompt depends on an earlier completion."""

from collections.abc import Hashable
from typing import Protocol

from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.seeds import request_seeds


class Stream(Protocol):
    """Requests that join while others are decoding."""

    def __len__(self) -> int:
        """How many requests are unfinished."""

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        """Queues one completion of `prompt`. No two unfinished requests may share a key."""

    def step(self) -> dict[Hashable, Completion]:
        """Decodes a little further, and returns the requests that this finished."""

    def interrupt(self) -> dict[Hashable, Completion]:
        """Ends every unfinished request, and returns what each has so far, which may be nothing."""


def generate(
    stream: Stream, prompts: list[list[int]], num_generations: int, sampling: Sampling, seed: int
) -> list[Completion]:
    """`Rollout.generate`, on an empty stream."""
    requests = [prompt for prompt in prompts for _ in range(num_generations)]
    for index, own_seed in enumerate(request_seeds(requests, seed)):
        stream.add(index, requests[index], sampling, own_seed)
    completions: dict[Hashable, Completion] = {}
    while len(stream):
        completions |= stream.step()
    return [completions[index] for index in range(len(requests))]
