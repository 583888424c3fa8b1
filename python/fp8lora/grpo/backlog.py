"""Which groups a round plays, and which it returns.

A round is one batch's sampling, and a rank's prompts have places 0, 1, 2... in the order of the
data. With `max_staleness`, groups are carried over, so that a slow one holds no other up. With
`overlap_rewards` each is scored as it ends. `dynamic_sampling` then replaces the flat ones.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fp8lora.episodes.episode import Episode
from fp8lora.episodes.play import Opening
from fp8lora.grpo.batch import Verdict, for_other_ranks
from fp8lora.rollout.driver import Driver, Play, Script
from fp8lora.rollout.protocol import Stream


def upcoming_places(used: int, postponed: list[int]) -> Iterator[int]:
    """Those that are left after `used` groups, where later ones have overtaken `postponed`."""
    return itertools.chain(postponed, itertools.count(used + len(postponed)))


def postponed_after(places: Collection[int], used: int, postponed: list[int]) -> list[int]:
    """What `postponed` becomes when `places` are used as well."""
    last = max([*places, *postponed])
    reached = itertools.takewhile(lambda place: place <= last, upcoming_places(used, postponed))
    return [place for place in reached if place not in places]


@dataclass
class Group:
    place: int
    first_round: int
    openings: list[Opening]
    plays: list[Play] = field(default_factory=list)
    stale_tokens: dict[Play, int] = field(default_factory=dict)
    scoring: Play | None = None
    is_spare: bool = False  # It is flat, and is taken only if there is no other.

    @property
    def has_ended(self) -> bool:
        return self.scoring.has_ended if self.scoring else all(p.has_ended for p in self.plays)

    @property
    def episodes(self) -> list[Episode]:
        return [replace(p.result, stale_tokens=self.stale_tokens.get(p, 0)) for p in self.plays]

    def for_other_ranks(self) -> "Group":
        """Of one that has ended."""
        stale = {_ended(for_other_ranks(each)): each.stale_tokens for each in self.episodes}
        scoring = self.scoring and _ended(self.scoring.result.for_other_ranks())
        return Group(self.place, self.first_round, [], list(stale), stale, scoring)

    def end_leases(self) -> None:
        while self.openings:
            if lease := self.openings.pop().lease:
                lease.end()


def _ended(result: Any) -> Play:
    no_script: Any = None
    return Play(0, no_script, result=result, has_ended=True)


class Choice(NamedTuple):
    taken: list[Group]
    replaced: list[Group]

    def for_other_ranks(self) -> "Choice":
        return Choice(*([group.for_other_ranks() for group in groups] for groups in self))


@dataclass
class Backlog:
    """The groups that have started and are not yet returned, oldest first.

    With a `judge`, a group has not ended until that has scored it. A round then replaces up to
    `most_replaced` flat ones.
    """

    groups_per_round: int
    group_size: int
    most_rounds_late: int = 0
    judge: Callable[[list[Episode]], Script[Verdict]] | None = None
    most_replaced: int = 0

    def __post_init__(self) -> None:
        self._driver, self._groups = Driver(), dict[int, Group]()

    def sample(
        self,
        stream: Stream,
        upcoming: Collection[int],
        open_group: Callable[[int], list[Opening]],
        round_: int,
        seed: int,
    ) -> Choice:
        """Plays until this round's groups have ended.

        `upcoming` has the next unused places: no more than the rounds that they may wait for can
        take, and `most_replaced` others. They start as the sampler has room, which episodes that
        wait for tools leave it.
        """
        self._remove(self._groups.keys() - set(upcoming))
        waiting = [place for place in reversed([*upcoming]) if place not in self._groups]
        for group in self._groups.values():
            group.stale_tokens = {play: play.sampled_tokens for play in group.plays}
        most_open = len(upcoming) - self.most_replaced
        is_low = (self.groups_per_round - 1) * self.group_size
        try:
            with self._driver.on(stream, seed):
                self._judge_ended()
                while not (choice := self._choose(round_, may_start_more=bool(waiting))):
                    while waiting and len(stream) <= is_low and len(self._open()) < most_open:
                        self._start(Group(place := waiting.pop(), round_, open_group(place)))
                    self._driver.advance()
                    self._judge_ended()
        except BaseException:
            self.clear()
            raise
        self._remove([group.place for group in choice.taken + choice.replaced])
        return choice

    def clear(self) -> None:
        """Drops every group. Their places start anew when they are next upcoming."""
        self._remove([*self._groups])

    def _open(self) -> list[Group]:
        return [group for group in self._groups.values() if not group.is_spare]

    def _start(self, group: Group) -> None:
        self._groups[group.place] = group
        for each in group.openings:
            group.plays.append(self._driver.start(each.script, each.seed, each.patience))

    def _judge_ended(self) -> None:
        for group in self._open():
            if self.judge and group.has_ended and not group.scoring:
                # Which groups are in a sampler's next round may depend on the verdict.
                patience = math.inf if self.most_replaced else 0
                group.scoring = self._driver.start(self.judge(group.episodes), patience=patience)
            if self.most_replaced and group.scoring and group.has_ended:
                group.is_spare = group.scoring.result.is_flat
                group.end_leases()

    def _remove(self, places: Collection[int]) -> None:
        for group in map(self._groups.pop, places):
            for play in filter(None, [*group.plays, group.scoring]):
                self._driver.drop(play)
            group.end_leases()

    def _choose(self, round_: int, *, may_start_more: bool) -> Choice | None:
        """The oldest that have ended, once later rounds can take all the others in time."""
        size, open_ = self.groups_per_round, self._open()
        taken = [group for group in open_ if group.has_ended][:size]
        places = {group.place for group in taken}
        others = [group for group in open_ if group.place not in places]
        spare = [group for group in self._groups.values() if group.is_spare]
        lacking = 0 if others or may_start_more else size - len(taken)
        taken, spare = taken + spare[:lacking], spare[lacking:]
        are_in_time = all(
            round_ + 1 + turn // size <= group.first_round + self.most_rounds_late
            for turn, group in enumerate(others)
        )
        return Choice(taken, spare) if len(taken) == size and are_in_time else None
