"""`max_staleness`: groups that are sampled across updates, so that a slow one holds no other up.

A rank's prompts have places 0, 1, 2... in the order of the data. A round is one batch's sampling.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fp8lora.rollout.protocol import Completion, Sampling, through_stop_string
from fp8lora.rollout.seeds import mixed
from fp8lora.rollout.stream import Stream


def upcoming_places(trained: int, postponed: list[int]) -> Iterator[int]:
    """Those that are left after `trained` groups, where later ones have overtaken `postponed`."""
    return itertools.chain(postponed, itertools.count(trained + len(postponed)))


def postponed_after(places: Collection[int], trained: int, postponed: list[int]) -> list[int]:
    """What `postponed` becomes when `places` are trained as well."""
    last = max([*places, *postponed])
    reached = itertools.takewhile(lambda place: place <= last, upcoming_places(trained, postponed))
    return [place for place in reached if place not in places]


@dataclass
class Draft:
    """A completion, as far as it has come."""

    completion: Completion = field(default_factory=lambda: Completion([], [], truncated=True))
    stale_tokens: int = 0  # its first ones, which an earlier policy sampled
    has_ended: bool = False

    def extend(self, more: Completion, sampling: Sampling, *, has_ended: bool) -> None:
        ids, logprobs = self.completion.token_ids, self.completion.logprobs
        joined = Completion(ids + more.token_ids, logprobs + more.logprobs, more.truncated)
        self.completion = through_stop_string(joined, sampling)  # one may span two rounds
        self.has_ended = has_ended or not self.completion.truncated


@dataclass
class Group:
    place: int
    prompt: list[int]
    first_round: int
    drafts: list[Draft]

    @property
    def has_ended(self) -> bool:
        return all(draft.has_ended for draft in self.drafts)


@dataclass
class Backlog:
    """The groups that have started and are not yet trained, oldest first."""

    groups_per_round: int
    group_size: int
    most_rounds_late: int
    sampling: Sampling
    groups: dict[int, Group] = field(default_factory=dict)

    def sample(
        self, stream: Stream, upcoming: Mapping[int, list[int]], round_: int, seed: int
    ) -> list[Group]:
        """Returns this round's groups.

        `upcoming` has the prompts of the next untrained places: no more than the rounds that they
        may wait for can take.
        """
        self.groups = {place: group for place, group in self.groups.items() if place in upcoming}
        waiting = [place for place in upcoming if place not in self.groups]
        for group in self.groups.values():
            for draft in group.drafts:
                draft.stale_tokens = len(draft.completion.token_ids)
            self._submit(stream, group, seed)
        while not (chosen := self._choose(round_)):
            while waiting and len(stream) <= (self.groups_per_round - 1) * self.group_size:
                place, drafts = waiting.pop(0), [Draft() for _ in range(self.group_size)]
                self.groups[place] = Group(place, upcoming[place], round_, drafts)
                self._submit(stream, self.groups[place], seed)
            while not (finished := stream.step()):
                pass
            self._record(finished, has_ended=True)
        self._record(stream.interrupt(), has_ended=False)
        return chosen

    def _submit(self, stream: Stream, group: Group, seed: int) -> None:
        for index, draft in enumerate(group.drafts):
            if not draft.has_ended:
                ids, key = draft.completion.token_ids, (group.place, index)
                rest = replace(
                    self.sampling, max_new_tokens=self.sampling.max_new_tokens - len(ids)
                )
                stream.add(key, group.prompt + ids, rest, mixed(seed, *key))

    def _record(self, pieces: dict[Any, Completion], *, has_ended: bool) -> None:
        for (place, index), piece in pieces.items():
            self.groups[place].drafts[index].extend(piece, self.sampling, has_ended=has_ended)

    def _choose(self, round_: int) -> list[Group]:
        """The oldest that have ended, once later rounds can take all the others in time."""
        size = self.groups_per_round
        chosen = [group for group in self.groups.values() if group.has_ended][:size]
        places = {group.place for group in chosen}
        others = (group for group in self.groups.values() if group.place not in places)
        are_in_time = all(
            round_ + 1 + turn // size <= group.first_round + self.most_rounds_late
            for turn, group in enumerate(others)
        )
        return chosen if len(chosen) == size and are_in_time else []
