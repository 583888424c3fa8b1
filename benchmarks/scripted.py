"""Random weights never stop by themselves, so a workload says how long each completion is."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fp8lora.rollout import Completion, Sampling
from fp8lora.rollout.driver import generate


class ScriptedLengths:
    """A rollout whose completions take `lengths` in turn, round and round."""

    def __init__(self, rollout: Any, prompt_tokens: int, lengths: list[int]) -> None:
        self._rollout, self._prompt_tokens = rollout, prompt_tokens
        self._lengths = itertools.cycle(lengths)
        self._totals: dict[Hashable, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rollout, name)

    def generate(self, *request: Any) -> list[Completion]:
        with self.stream() as stream:
            return generate(stream, *request)

    @contextmanager
    def stream(self) -> Iterator[Any]:
        with self._rollout.stream() as stream:
            add = stream.add

            def add_scripted(key: Hashable, prompt: list[int], how: Sampling, seed: int) -> None:
                if len(prompt) == self._prompt_tokens:  # a longer one was carried over
                    self._totals[key] = len(prompt) + next(self._lengths)
                room = self._totals[key] - len(prompt)
                add(key, prompt, replace(how, max_new_tokens=room, stop_token_ids=()), seed)

            stream.add = add_scripted
            yield stream
