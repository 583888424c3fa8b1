"""A `Stream`'s `add` and `step` on any `Rollout`: each step is one call of `generate`."""

from collections.abc import Hashable
from dataclasses import replace
from math import gcd
from typing import Any, NamedTuple

from fp8lora.rollout.protocol import (
    Completion,
    Rollout,
    Sampling,
    checked_completions,
    through_stop_string,
)
from fp8lora.rollout.seeds import mixed


class _Request(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    seed: int
    so_far: Completion


class Rounds:
    """Its keys must be sortable, and its requests' `Sampling`s differ only in their lengths."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._requests: dict[Any, _Request] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        self._requests[key] = _Request(prompt, sampling, seed, Completion([], [], truncated=True))

    def step(self) -> dict[Hashable, Completion]:
        """Goes as far as the shortest limit, since any further may not fit in the context."""
        # By key, so that the order in which requests came changes no sample.
        requests = dict(sorted(self._requests.items()))
        groups: dict[tuple[int, ...], list[Any]] = {}
        for key, request in requests.items():
            groups.setdefault((*request.prompt, *request.so_far.token_ids), []).append(key)
        # Equal groups are asked for as such, and can then share their prompts' work.
        copies = gcd(*map(len, groups.values()))
        prompts = [list(p) for p, keys in groups.items() for _ in range(len(keys) // copies)]
        keys = [key for keys in groups.values() for key in keys]
        room = min(r.sampling.max_new_tokens - len(r.so_far.token_ids) for r in requests.values())
        sampling = replace(requests[keys[0]].sampling, max_new_tokens=room)
        seed = mixed(room, *(request.seed for request in requests.values()))
        pieces = checked_completions(self._rollout, prompts, copies, sampling, seed)

        finished = {}
        for key, piece in zip(keys, pieces, strict=True):
            request = requests[key]
            ids, logprobs = request.so_far.token_ids, request.so_far.logprobs
            joined = Completion(ids + piece.token_ids, logprobs + piece.logprobs, piece.truncated)
            joined = through_stop_string(joined, sampling)
            if joined.truncated and len(joined.token_ids) < request.sampling.max_new_tokens:
                self._requests[key] = request._replace(so_far=joined)
            else:
                finished[key] = joined
                del self._requests[key]
        return finished
