"""Sampling for callers whose next prompt depends on an earlier completion."""

from collections.abc import Hashable
from typing import Protocol

from fp8lora.rollout.protocol import Completion, Sampling


class Stream(Protocol):
    """Requests that join while others are decoding."""

    def __len__(self) -> int:
        """How many requests are unfinished."""

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        """Queues one completion of `prompt`. No two unfinished requests may share a key."""

    def step(self) -> dict[Hashable, Completion]:
        """Decodes a little further, and returns the requests that this finished."""
