"""What an episode starts from, and what it leaves."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fp8lora.data.chat.messages import Messages
from fp8lora.data.rows import Row
from fp8lora.episodes.calls import FAILURES, Result
from fp8lora.episodes.toolbox import Lease
from fp8lora.rollout.protocol import Completion

AGENT_FAILURES = ("raised", "timed_out", "silent")


class Prompt(NamedTuple):
    row: Row
    ids: list[int]  # They lack what `reset` will add. An agent writes its own, and has none.
    task_seed: int  # What `reset` draws from, for every rollout of a group.


@dataclass(frozen=True)
class Dialogue:
    """The turns of an episode that could have several."""

    messages: Messages  # All that follow the prompt.
    results: tuple[Result, ...] | None = None  # None: there were no tools to call.
    met_turn_limit: bool = False

    def statistics(self) -> dict[str, list[float]]:
        """Values whose means over a batch are its metrics: one for the episode, or one a call."""
        turns = [float(sum(message["role"] == "assistant" for message in self.messages))]
        if self.results is None:
            return {"tools/turns": turns}
        failures = [result.failure for result in self.results]
        return {
            "tools/turns": turns,
            "tools/turn_limit_ratio": [self.met_turn_limit],
            "tools/call_frequency": [len(failures)],
            "tools/failure_frequency": [failure is not None for failure in failures],
            **{f"tools/{kind}_frequency": [f == kind for f in failures] for kind in FAILURES},
        }


class Transcript:
    """A prompt, and all that the model has written and read after it."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt, self.tokens = prompt, list(prompt)
        self._logprobs, self._is_sampled = list[float](), list[bool]()

    def add(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        """Only tokens that were sampled have `logprobs`."""
        self.tokens += ids
        self._logprobs += logprobs or [0.0] * len(ids)
        self._is_sampled += [logprobs is not None] * len(ids)

    def completion(self, truncated: bool) -> Completion:
        ids = self.tokens[len(self.prompt) :]
        return Completion(ids, self._logprobs, truncated, self._is_sampled)


class Branch(NamedTuple):
    """One sequence to train on."""

    prompt: list[int]
    completion: Completion
    order: np.ndarray  # For each token that was sampled: how many its episode sampled before.


@dataclass(frozen=True)
class AgentRun:
    """What an agent did. One that failed leaves no branch to train on."""

    branches: tuple[Branch, ...]
    turns: int
    reward: float | None
    failure: str | None = None  # One of `AGENT_FAILURES`.
    problem: str = ""

    def statistics(self) -> dict[str, list[float]]:
        return {
            "agent/turns": [self.turns],
            "agent/branches": [len(self.branches)],
            "agent/failure_ratio": [self.failure is not None],
            **{f"agent/{kind}_ratio": [self.failure == kind] for kind in AGENT_FAILURES},
        }


@dataclass(frozen=True)
class Episode:
    """One rollout, played to its end. An agent's has the tokens of its latest branch."""

    row: Row  # Its prompt has what `reset` added.
    prompt: list[int]
    completion: Completion
    lease: Lease | None = None
    dialogue: Dialogue | None = None
    last_turn_start: int = 0  # In the completion.
    stale_tokens: int = 0  # How many of the model's tokens, the first, an earlier policy sampled.
    agent: AgentRun | None = None

    @property
    def branches(self) -> tuple[Branch, ...]:
        if self.agent:
            return self.agent.branches
        return (
            Branch(self.prompt, self.completion, np.arange(len(self.completion.sampled_logprobs))),
        )

    @property
    def sampled_tokens(self) -> int:
        return sum(len(branch.order) for branch in self.branches)

    @property
    def has_failed(self) -> bool:
        return bool(self.agent and self.agent.failure)

    @property
    def environment(self) -> Any:
        return self.lease.seat.environment if self.lease else None
