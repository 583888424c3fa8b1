"""Which groups a round plays, and which it returns.

A round is one batch's sampling, and a rank's prompts have places 0, 1, 2... in the order of the
data. With `max_staleness`, groups are carried over, so that a slow one holds no other up.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from fp8lora.episodes.episode import Episode
from fp8lora.episodes.play import Opening
from fp8lora.rollout.driver import Driver, Play
from fp8lora.rollout.protocol import Stream


def upcoming_places(trained: int, postponed: list[int]) -> Iterator[int]:
    """Those that are left after `trained` groups, where later ones have overtaken `postponed`."""
    return itertools.chain(postponed, itertools.count(trained + len(postponed)))


def postponed_after(places: Collection[int], trained: int, postponed: list[int]) -> list[int]:
    """What `postponed` becomes when `places` are trained as well."""
    last = max([*places, *postponed])
    reached = itertools.takewhile(lambda place: place <= last, upcoming_places(trained, postponed))
    return [place for place in reached if place not in places]


@dataclass
class Group:
    place: int
    first_round: int
    openings: list[Opening]
    plays: list[Play] = field(default_factory=list)
    stale_tokens: dict[Play, int] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return all(play.has_ended for play in self.plays)

    @property
    def episodes(self) -> list[Episode]:
        return [replace(p.result, stale_tokens=self.stale_tokens.get(p, 0)) for p in self.plays]


class Backlog:
    """The groups that have started and are not yet returned, oldest first."""

    def __init__(self, groups_per_round: int, group_size: int, most_rounds_late: int = 0) -> None:
        self.groups_per_round, self.group_size = groups_per_round, group_size
        self.most_rounds_late = most_rounds_late
        self._driver, self._groups = Driver(), dict[int, Group]()

    def sample(
        self,
        stream: Stream,
        upcoming: Collection[int],
        open_group: Callable[[int], list[Opening]],
        round_: int,
        seed: int,
    ) -> list[Group]:
        """Returns this round's groups.

        `upcoming` has the next untrained places: no more than the rounds that they may wait for
        can take. They start as the sampler has room, which episodes that wait for tools leave it.
        """
        self._remove(self._groups.keys() - set(upcoming))
        waiting = [place for place in reversed([*upcoming]) if place not in self._groups]
        for group in self._groups.values():
            group.stale_tokens = {play: play.sampled_tokens for play in group.plays}
        try:
            with self._driver.on(stream, seed):
                while not (chosen := self._choose(round_)):
                    while waiting and len(stream) <= (self.groups_per_round - 1) * self.group_size:
                        place = waiting.pop()
                        group = self._groups[place] = Group(place, round_, open_group(place))
                        group.plays += (self._driver.start(each.script) for each in group.openings)
                    self._driver.advance()
        except BaseException:
            self.clear()
            raise
        self._remove([group.place for group in chosen])
        return chosen

    def clear(self) -> None:
        """Drops every group. Their places start anew when they are next upcoming."""
        self._remove([*self._groups])

    def _remove(self, places: Collection[int]) -> None:
        for group in map(self._groups.pop, places):
            for play in group.plays:
                self._driver.drop(play)
            for opening in group.openings:
                if opening.lease:
                    opening.lease.end()

    def _choose(self, round_: int) -> list[Group]:
        """The oldest that have ended, once later rounds can take all the others in time."""
        size = self.groups_per_round
        chosen = [group for group in self._groups.values() if group.has_ended][:size]
        places = {group.place for group in chosen}
        others = (group for group in self._groups.values() if group.place not in places)
        are_in_time = all(
            round_ + 1 + turn // size <= group.first_round + self.most_rounds_late
            for turn, group in enumerate(others)
        )
        return chosen if len(chosen) == size and are_in_time else []
