"""How much time the drafter's lessons may take.

Doubling what it has learned from takes as long as all its lessons so far, and should gain about
what the last doubling did. So lessons pay while their share of the time is below that gain.
"""

from fp8lora.rollout.drafting.pace import Acceptance, Report

_LEAST_SHARE = 0.01  # of the time, to keep up with the policy
_FREE_SHARE, _SHARE_OF_SAVINGS = 0.02, 0.5  # Their sum is the most.
_TELLING = 2000  # drafts, from which an acceptance is more than noise


class Budget:
    def __init__(self) -> None:
        self.left, self.spent = 0.0, 0.0  # seconds. A lesson that overruns leaves a debt.
        self._share = _FREE_SHARE
        # Of the drafts since it had learned from `_mark` tokens, and of those from the mark before.
        self._mark, self._latest, self._earlier = 0, Acceptance(), Acceptance()

    def earn(self, report: Report, learned_tokens: int) -> None:
        """`report` is on a drafter that had learned from so many tokens."""
        if learned_tokens > 2 * self._mark and self._latest.tried >= _TELLING:
            self._earlier, self._latest = self._latest, Acceptance()
        if not self._latest.tried:
            self._mark = learned_tokens
        self._latest += report.acceptance
        if min(self._earlier.tried, self._latest.tried) >= _TELLING:
            gain = self._latest.tokens_a_step() / self._earlier.tokens_a_step() - 1
            self._share = max(_LEAST_SHARE, gain)
        most = _FREE_SHARE * report.seconds + _SHARE_OF_SAVINGS * max(0, report.saved_seconds)
        self.left = min(self.left, 0) + min(self._share * report.seconds, most)

    def spend(self, seconds: float) -> None:
        self.left, self.spent = self.left - seconds, self.spent + seconds
