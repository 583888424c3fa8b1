"""Random weights never stop by themselves, and say nothing of how many drafts would be kept."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fp8lora.rollout import Completion, Sampling
from fp8lora.rollout.driver import generate

DRAFTS, TOKENS_A_STEP = 4, 2.35


def script_acceptance() -> None:
    """From here on, our verifier does its work and then keeps drafts by chance, as the peer's does.

    Tokens then follow drafts that they differ from, so the sampler's log-probs mean nothing.
    """
    from fp8lora.rollout.vllm.planned import sampler

    roots = np.roots([1] * DRAFTS + [1 - TOKENS_A_STEP])  # 1 + chance + chance^2 + ...
    chance, verify = roots[np.isreal(roots)].real.max(), sampler.verify

    def scripted(drawn: Any, inputs: Any, starts: Any, most_rows: int) -> tuple[Any, Any]:
        tokens, kept = verify(drawn, inputs, starts, most_rows)
        return tokens, kept.geometric_(1 - chance).minimum(starts.diff())

    sampler.verify = scripted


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
