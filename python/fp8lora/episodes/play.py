"""The kinds of episode. Each is a script for `rollout.driver`, which returns an `Episode`."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from fp8lora.data.chat.messages import Message, Messages, read_variables
from fp8lora.data.chat.thoughts import without_thoughts
from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import Row, RowWarnings
from fp8lora.episodes.calls import Result, carry_out
from fp8lora.episodes.episode import Dialogue, Episode, Prompt, Transcript
from fp8lora.episodes.format import ToolFormat, whole_characters
from fp8lora.episodes.toolbox import Lease, Seat, Toolbox
from fp8lora.guards.terminal import printable
from fp8lora.rollout.driver import Script, Turn
from fp8lora.rollout.protocol import Sampling
from fp8lora.user_code.runner import Job


@dataclass(frozen=True)
class ToolLimits:
    rounds: int | None  # Of calls and their results.
    result_tokens: int | None
    seconds: float | None


class Opening(NamedTuple):
    """An episode that is ready to play. Its lease must be ended when it is over, or dropped."""

    script: Script[Episode]
    lease: Lease | None = None
    seed: int | None = None  # These two are `Driver.start`'s.
    patience: float = math.inf


class Player:
    """Chooses the kind of episode for each prompt, and opens it."""

    def __init__(self, encoder: Encoder, toolbox: Toolbox | None, limits: ToolLimits) -> None:
        self._encoder, self._toolbox, self._limits = encoder, toolbox, limits
        self._warn, self._has_tools = RowWarnings(), bool(toolbox and toolbox.schemas)
        self.has_turns = self._has_tools or bool(toolbox and toolbox.has_user)
        if toolbox and encoder.tokenizer is None:
            raise ValueError("tools and environments need a tokenizer, and prompts of messages")
        if toolbox and self.has_turns:
            self._format = ToolFormat(encoder, toolbox.schemas, toolbox.has_user)

    def prompt_ids(self, row: Row) -> list[int]:
        shown = self._toolbox.shown(row) if self._toolbox else row
        if row.get("tools") and shown["tools"] is not row["tools"]:
            self._warn(row, "the model is shown the tools that it can call, not the row's 'tools'")
        return self._encoder.prompt(shown)

    def open(self, prompt: Prompt, copies: int, sampling: Sampling, longest: int) -> list[Opening]:
        """A group's episodes. A prompt and its completion have `longest` tokens at most."""
        row = prompt.row
        if self._toolbox is None:
            return [Opening(_one_turn(row, prompt.ids, sampling)) for _ in range(copies)]
        leases, observations = self._toolbox.lend(row, copies, prompt.task_seed)
        try:
            starts = {
                text: self._start(row, text, sampling, longest)
                for text in dict.fromkeys(observations)
            }
        except BaseException:
            for lease in leases:
                lease.end()
            raise
        openings = []
        for lease, observation in zip(leases, observations, strict=True):
            shown, ids, own = starts[observation]
            seen = Row(row | {"prompt": shown["prompt"]}, row.origin)
            script = _one_turn(seen, ids, own, lease)
            if self.has_turns:
                script = self._many_turns(seen, ids, own, lease, read_variables(shown, self._warn))
            openings.append(Opening(script, lease))
        return openings

    def _start(
        self, row: Row, observation: str, sampling: Sampling, longest: int
    ) -> tuple[Row, list[int], Sampling]:
        """The row as the model sees it, its tokens, and how to sample in the room that is left."""
        assert self._toolbox
        shown = self._toolbox.shown(row, observation := whole_characters(observation))
        ids = self._encoder.prompt(shown, observation)
        if len(ids) + sampling.max_new_tokens <= longest:
            return shown, ids, sampling
        problem = (
            f"with what reset returned, the prompt has {len(ids)} tokens, and the sampler has room "
            f"for {longest} in all. max_prompt_length adds room, up to the model's context"
        )
        if len(ids) >= longest:
            raise row.error(problem)
        self._warn(row, f"completions stop early: {problem}", kind="room")
        return shown, ids, replace(sampling, max_new_tokens=longest - len(ids))

    def _many_turns(
        self, row: Row, prompt: list[int], sampling: Sampling, lease: Lease, variables: Any
    ) -> Script[Episode]:
        """Tokens are only ever appended. The tools' and the user's count against the limit too."""
        transcript, before, end = Transcript(prompt), prompt, len(prompt) + sampling.max_new_tokens
        tokens = transcript.tokens
        messages: Messages = []
        results: list[Result] = []
        rounds, met_turn_limit = 0, False
        while True:
            turn_start = len(tokens) - len(prompt)
            turn = yield Turn(list(tokens), replace(sampling, max_new_tokens=end - len(tokens)))
            transcript.add(turn.token_ids, turn.logprobs)
            message, calls = self._format.read(before, turn.token_ids, variables)
            messages.append(message)
            if truncated := turn.truncated:
                break
            if calls and lease.seat.tools:
                if met_turn_limit := rounds == self._limits.rounds:
                    break
                rounds, whole = rounds + 1, []
                for call in calls:
                    whole.append((yield from carry_out(call, lease.seat, self._limits.seconds)))
                shown, before = self._fitted(whole, turn.token_ids, end - len(tokens), variables)
                self._warn_of_failures(row, shown)
                results += shown
                answers = [{"role": "tool", "name": r.call.name, "content": r.text} for r in shown]
            else:
                if (text := (yield from _users_answer(row, lease.seat, message))) is None:
                    break
                answers = [{"role": "user", "content": text}]
                before = self._format.tokens_between(turn.token_ids, answers, variables)
            if truncated := len(tokens) + len(before) >= end:
                break
            messages += answers
            transcript.add(before)
        dialogue = Dialogue(messages, tuple(results) if self._has_tools else None, met_turn_limit)
        return Episode(row, prompt, transcript.completion(truncated), lease, dialogue, turn_start)

    def _fitted(
        self, results: Sequence[Result], turn: list[int], room: int, variables: Any
    ) -> tuple[list[Result], list[int]]:
        """The results as the model reads them, and the tokens up to its next turn."""
        limit = min(room, self._limits.result_tokens or room)
        # If they do not fit, they get half of the room, and leave the other half for an answer.
        for most in (limit, min(limit, room // 2 // len(results))):
            shown = [self._format.shortened(result, most) for result in results]
            ids = self._format.tokens_after(turn, shown, variables)
            if len(ids) < room:
                break
        return shown, ids

    def _warn_of_failures(self, row: Row, results: Sequence[Result]) -> None:
        """These may be faults of the tool's, which a metric alone would leave unexplained."""
        for call, text, failure in results:
            if failure in ("raised", "timed_out", "too_long"):
                problem = f"the tool {call.name} failed ({failure}), and the model was told: "
                shown = text if len(text) < 200 else f"...{text[-200:]}"
                self._warn(row, problem + printable(shown), kind=(call.name, failure))


def _users_answer(row: Row, seat: Seat, reply: Message) -> Generator[Job, Any, str | None]:
    """What the environment says next, if it plays the user. It is not shown the thoughts."""
    if getattr(seat.environment, "on_reply", None) is None:
        return None
    name, text = f"{type(seat.environment).__name__}.on_reply", without_thoughts(reply["content"])
    with seat.runner.start(name, partial(seat.environment.on_reply, text.strip())) as job:
        yield job
    try:
        answer = job.result()
    except Exception as error:
        problem = f"{name}, given {text!r:.200}, raised {type(error).__name__}: {error}"
        raise row.error(problem) from error
    if not isinstance(answer, str | None):
        raise row.error(f"{name} must return text or None, not {answer!r:.60}")
    return answer


def _one_turn(
    row: Row, prompt: list[int], sampling: Sampling, lease: Lease | None = None
) -> Script[Episode]:
    completion = yield Turn(prompt, sampling)
    return Episode(row, prompt, completion, lease)
