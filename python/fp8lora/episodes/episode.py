"""One rollout's turns. Its tokens are only ever appended to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fp8lora.data.chat.messages import Messages
from fp8lora.episodes.calls import FAILURES, Call, Result
from fp8lora.episodes.format import ToolFormat
from fp8lora.episodes.toolbox import Seat
from fp8lora.rollout.protocol import Completion


@dataclass(frozen=True)
class Rules:
    format: ToolFormat
    most_rounds: int | None  # Of calls and their results.
    most_result_tokens: int | None
    timeout: float | None


class Episode:
    """`budget` counts the model's tokens and the tools'. `variables` are the chat template's."""

    def __init__(
        self, rules: Rules, seat: Seat, prompt: list[int], budget: int, variables: Mapping[str, Any]
    ) -> None:
        self.rules, self.seat, self.prompt = rules, seat, prompt
        self._budget, self._variables = budget, variables
        self.completion = Completion([], [], truncated=False, loss_mask=[])
        self.messages: Messages = []
        self.results: list[Result] = []
        self.turns, self.met_turn_limit = 0, False
        self.last_turn_start = len(prompt)  # In `tokens`.

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.completion.token_ids

    @property
    def room(self) -> int:
        return self._budget - len(self.completion.token_ids)

    def statistics(self) -> dict[str, list[float]]:
        """Values whose means over a batch are its metrics: one for the episode, or one a call."""
        failures = [result.failure for result in self.results]
        return {
            "tools/turns": [self.turns],
            "tools/turn_limit_ratio": [self.met_turn_limit],
            "tools/call_frequency": [len(failures)],
            "tools/failure_frequency": [failure is not None for failure in failures],
            **{f"tools/{kind}_frequency": [f == kind for f in failures] for kind in FAILURES},
        }

    def add_turn(self, turn: Completion) -> list[Call]:
        """Returns the calls to carry out. With none, the episode has ended."""
        message, calls = self.rules.format.read(self.tokens, turn.token_ids, self._variables)
        self.messages.append(message)
        self.last_turn_start = len(self.tokens)
        self._append(turn, is_sampled=True)
        self.turns += 1
        if turn.truncated or not self.seat.tools:
            return []
        limit = self.rules.most_rounds
        self.met_turn_limit = bool(calls) and limit is not None and self.turns > limit
        return [] if self.met_turn_limit else calls

    def add_results(self, results: list[Result]) -> bool:
        """Whether the model has room for another turn."""
        room, format_ = self.room, self.rules.format
        limit = min(room, self.rules.most_result_tokens or room)
        # If they do not fit, they get half of the room, and leave the other half for an answer.
        for most in (limit, min(limit, room // 2 // len(results))):
            shown = [format_.shortened(result, most) for result in results]
            ids = format_.tokens_after(self.completion.token_ids, shown, self._variables)
            if len(ids) < room:
                break
        self.results += shown
        if len(ids) >= room:
            self._append(Completion([], [], truncated=True), is_sampled=False)
            return False
        self.messages += [{"role": "tool", "name": r.call.name, "content": r.text} for r in shown]
        self._append(Completion(ids, [0.0] * len(ids), truncated=False), is_sampled=False)
        return True

    def _append(self, more: Completion, *, is_sampled: bool) -> None:
        so_far = self.completion
        self.completion = Completion(
            so_far.token_ids + more.token_ids,
            so_far.logprobs + more.logprobs,
            more.truncated,
            [*(so_far.loss_mask or ()), *[is_sampled] * len(more.token_ids)],
        )
