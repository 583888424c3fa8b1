"""Top-k, top-p and min-p by the trainer's own function, in our own model class.

vLLM's break ties among equal logits in their own way, which changes with the size of the batch.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from fp8lora.rollout.distribution import truncates
from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.stream import Stream
from fp8lora.rollout.vllm.engine import Engine
from fp8lora.rollout.vllm.planned import PlannedWeights


class TruncatingEngine(Engine):
    def __init__(
        self, device: torch.device, arguments: dict[str, Any], weights: PlannedWeights
    ) -> None:
        super().__init__(device, arguments)
        self._weights = weights

    @contextmanager
    def stream(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        try:
            with super().stream(*arguments, **options) as stream:
                yield _TruncatingStream(stream, self._weights)
        finally:
            self._weights.truncation = None


class _TruncatingStream:
    def __init__(self, stream: Stream, weights: PlannedWeights) -> None:
        self._stream, self._weights = stream, weights

    def __len__(self) -> int:
        return len(self._stream)

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        truncation = None
        if truncates(sampling) and sampling.temperature > 0:
            truncation = replace(sampling, max_new_tokens=1, stop_token_ids=(), stop_strings=None)
        if len(self) and truncation != self._weights.truncation:
            raise ValueError(
                f"request {key} cuts its distribution differently from those that are decoding: "
                "with top_k, top_p or min_p, they need the same settings and temperature"
            )
        self._stream.add(key, prompt, replace(sampling, top_p=1.0, top_k=0, min_p=0.0), seed)
        self._weights.truncation = truncation

    def step(self) -> dict[Hashable, Completion]:
        return self._stream.step()

    def interrupt(self) -> dict[Hashable, Completion]:
        return self._stream.interrupt()
