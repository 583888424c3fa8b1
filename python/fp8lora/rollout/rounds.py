"""A `Stream` on a sampler's `generate`: each step is a round, which finishes every request."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby, repeat
from math import gcd
from typing import Any, NamedTuple

from fp8lora.rollout.protocol import (
    NOTHING_YET,
    Completion,
    Rollout,
    Sampling,
    joined,
    through_stop_string,
)
from fp8lora.rollout.seeds import mixed

# One call has one limit on length. It serves requests with at least this share of the most room.
_ALIKE_ROOM = 0.75


class Request(NamedTuple):
    key: Any
    prompt: list[int]
    room: int
    stops: tuple[str, ...] = ()


class Rounds:
    """Its keys must be sortable, and its requests' `Sampling`s differ only in length and stops.

    `seed` takes the place of the requests' own. Equal prompts are asked for in groups of up to
    `group_size`, which can then share their work.
    """

    is_in_rounds = True  # The driver then waits for every episode's next turn.

    def __init__(self, rollout: Rollout, seed: int, group_size: int) -> None:
        self._rollout, self._seed, self._group_size = rollout, seed, group_size
        self._requests: list[Request] = []
        self._samplings: dict[tuple[str, ...], Sampling] = {}  # By their stop strings.

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        stops = sampling.stop_strings.strings if sampling.stop_strings else ()
        self._requests.append(Request(key, prompt, sampling.max_new_tokens, stops))
        self._samplings[stops] = sampling

    def interrupt(self) -> dict[Hashable, Completion]:
        requests, self._requests = self._requests, []
        return {request.key: NOTHING_YET for request in requests}

    def step(self) -> dict[Hashable, Completion]:
        requests, self._requests = self._requests, []
        turns = dict[Hashable, Completion]()
        for stops in sorted({request.stops for request in requests}):
            self._sampling = self._samplings[stops]
            turns |= self._turns([request for request in requests if request.stops == stops])
        return turns

    def _turns(self, requests: list[Request]) -> dict[Hashable, Completion]:
        """A request that its call's limit cuts short is asked again, for exactly the rest."""
        turns, rests = dict[Hashable, Completion](), []
        for (key, prompt, room, _), limit, piece in self._sample(requests, _ALIKE_ROOM):
            turns[key] = piece
            if piece.truncated and len(piece.token_ids) == limit < room:
                rests.append(Request(key, prompt + piece.token_ids, room - limit))
        for request, _, piece in self._sample(rests, 1):
            turns[request.key] = joined(turns[request.key], piece, self._sampling)
        return turns

    def _sample(
        self, requests: list[Request], alike: float
    ) -> Iterator[tuple[Request, int, Completion]]:
        """Each request, the limit of the call that served it, and what that gave."""
        for members, limit in self._calls(requests, alike):
            members.sort()  # The order in which they came must change no sample.
            runs = groupby(members, lambda request: request.prompt)
            copies = gcd(self._group_size, *(len(list(run)) for _, run in runs))
            pieces = self._generate(members, copies, replace(self._sampling, max_new_tokens=limit))
            self._seed = mixed(self._seed)
            yield from zip(members, repeat(limit), pieces)

    def _calls(self, requests: list[Request], alike: float) -> Iterator[tuple[list[Request], int]]:
        """None is asked for more than its room, which might not fit in the sampler's context."""
        while requests:
            least = alike * max(request.room for request in requests)
            members = [request for request in requests if request.room >= least]
            requests = [request for request in requests if request.room < least]
            yield members, min(request.room for request in members)

    def _generate(
        self, members: list[Request], copies: int, sampling: Sampling
    ) -> list[Completion]:
        prompts = [request.prompt for request in members[::copies]]
        completions = self._rollout.generate(prompts, copies, sampling, self._seed)
        if len(completions) != len(members) or not all(
            0 < len(c.token_ids) == len(c.logprobs) for c in completions
        ):
            raise RuntimeError(
                f"{type(self._rollout).__name__} must return {len(members)} completions, each "
                "with at least one token and a log-prob for every token"
            )
        return [through_stop_string(completion, sampling) for completion in completions]
