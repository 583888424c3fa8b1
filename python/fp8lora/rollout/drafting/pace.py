"""How many drafts a step makes: the number that is measured to give the most tokens a second."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

DRAFTS = (0, 1, 2, 4)  # Each has CUDA graphs of its own.
MOST_ROWS = 512  # in a step with drafts
OVERSHOOT = 2 * max(DRAFTS) + 1  # positions past a sequence's end that steps under way may ask for

STRETCH, _SETTLING = 16, 3  # steps with one number, and how many of them are under way at a change
_TRIAL_SHARE = 0.01  # of the time, which trying other numbers may lose
_REMEMBERED = 256  # drafts, by which the acceptance outweighs a stretch's own


def largest_batch(drafts: int) -> int:
    return MOST_ROWS // (1 + drafts)


def _guessed_cost(batch: int, drafts: int) -> float:
    """In small steps. Measurements correct it, so it only decides what is tried first."""
    return 1 + 0.05 * drafts + batch * (1 + drafts) / 200


@dataclass(frozen=True)
class Acceptance:
    """Counts of drafts. One after a wrong one is not tried."""

    kept: float = 0.0
    tried: float = 0.0

    def __add__(self, other: "Acceptance") -> "Acceptance":
        return Acceptance(self.kept + other.kept, self.tried + other.tried)

    def at_most(self, tried: float) -> "Acceptance":
        share = min(1.0, tried / self.tried)
        return Acceptance(share * self.kept, share * self.tried)

    def tokens_a_step(self, drafts: int = max(DRAFTS)) -> float:
        return sum((self.kept / self.tried) ** depth for depth in range(1 + drafts))


class Report(NamedTuple):
    seconds: float
    saved_seconds: float  # by drafts: an estimate
    acceptance: Acceptance


class Pace:
    """`table` is the scheduler's number of drafts for each size of batch, which this rewrites."""

    def __init__(self, table: list[int], clock: Callable[[], float] = time.perf_counter) -> None:
        self._table, self._clock = table, clock
        self._tokens, self._steps, self._saved, self._taken_at = 0, 0, 0.0, clock()
        self._time = self._taken_at  # of the last step's end
        self._recent, self._unreported, self._credit = Acceptance(1, 2), Acceptance(), 0.0
        # Seconds for each guessed step: by the batch's bit length, then by drafts, oldest first.
        self._units: dict[int, dict[int, float]] = defaultdict(dict)
        self.rest()

    def take_counts(self) -> tuple[int, int]:
        """Tokens and steps, summed over the sequences, since the last call."""
        counts, self._tokens, self._steps = (self._tokens, self._steps), 0, 0
        return counts

    def take_report(self) -> Report:
        """On the time since the last call."""
        before, self._taken_at = self._taken_at, self._clock()
        report = Report(self._taken_at - before, self._saved, self._unreported)
        self._saved, self._unreported = 0.0, Acceptance()
        return report

    def rest(self) -> None:
        """No drafts until the next `after_step`."""
        self._begin(0)
        self._is_resting = True

    def after_step(self, gains: Sequence[int]) -> None:
        """`gains` has the number of new tokens for each sequence that got any."""
        if not gains:
            return
        self._tokens, self._steps = self._tokens + sum(gains), self._steps + len(gains)
        before, self._time = self._time, self._clock()
        self._stretch.append((self._time - before, list(gains)))
        if len(self._stretch) == STRETCH:
            self._learn(*zip(*self._stretch[_SETTLING:], strict=True))
        if len(self._stretch) == STRETCH or self._is_resting:
            self._begin(self.choose(len(gains)))

    def choose(self, batch: int) -> int:
        """The best number, or the one that was timed longest ago if the time it loses is earned."""
        allowed = [drafts for drafts in DRAFTS if not drafts or batch <= largest_batch(drafts)]
        speeds = {n: self._recent.tokens_a_step(n) / self._seconds(batch, n) for n in allowed}
        best, timed = max(allowed, key=speeds.__getitem__), list(self._units[batch.bit_length()])
        if timed and 0 not in timed:  # It is what the others must beat, and loses nothing to "off".
            return 0
        others = [n for n in allowed if n not in timed] + [n for n in timed if n in allowed]
        if (trial := next((n for n in others if n != best), None)) is None or not timed:
            return best
        if trial not in timed and speeds[trial] > speeds[0]:  # It too should beat "off".
            return trial
        loss = STRETCH * self._seconds(batch, trial) * max(0.1, 1 - speeds[trial] / speeds[best])
        if loss > self._credit:
            return best
        self._credit -= loss
        return trial

    def _begin(self, drafts: int) -> None:
        self._drafts, self._time, self._is_resting = drafts, self._clock(), False
        self._stretch: list[tuple[float, list[int]]] = []
        fitting = (drafts if n <= largest_batch(drafts) else 0 for n in range(len(self._table)))
        self._table[:] = fitting

    def _learn(self, times: Sequence[float], steps: Sequence[list[int]]) -> None:
        # Medians leave out the steps that read a prompt, or that waited for something else.
        drafts, seconds, batch = self._drafts, median(times), int(median(map(len, steps)))
        self._credit += _TRIAL_SHARE * STRETCH * seconds
        if drafts and batch > largest_batch(drafts):  # It grew, and the table gave it none.
            return
        units = self._units[batch.bit_length()]
        units.pop(drafts, None)
        units[drafts] = max(seconds, 1e-9) / _guessed_cost(batch, drafts)
        if drafts:
            gains = [gain for step in steps for gain in step]
            new = Acceptance(sum(gains) - len(gains), sum(min(gain, drafts) for gain in gains))
            self._recent = self._recent.at_most(_REMEMBERED) + new
            self._unreported += new
            self._saved += STRETCH * (fmean(gains) * self._seconds(batch, 0) - seconds)

    def _seconds(self, batch: int, drafts: int) -> float:
        units = self._units[batch.bit_length()]
        return _guessed_cost(batch, drafts) * units.get(drafts, fmean(units.values() or [1.0]))
