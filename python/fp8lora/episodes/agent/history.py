"""The tokens of an agent's rollout. Each that was sampled is in one branch, after what it saw."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fp8lora.data.chat.messages import Message, Messages
from fp8lora.episodes.episode import Branch
from fp8lora.rollout.protocol import Completion

_in_order = json.JSONEncoder(sort_keys=True).encode


@dataclass(eq=False)
class _Strand:
    """A branch that may still grow."""

    tokens: list[int]
    prompt_length: int
    logprobs: list[float] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    order: list[int] = field(default_factory=list)

    def branch(self, truncated: bool) -> Branch:
        prompt, ids = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        return Branch(
            prompt, Completion(ids, self.logprobs, truncated, self.is_sampled), np.array(self.order)
        )


class History:
    def __init__(self) -> None:
        self.sampled_tokens = self.turns = self.last_turn_start = 0
        self._strands: list[_Strand] = []  # The last has the latest turn.
        self._ends: dict[bytes, tuple[_Strand, int]] = {}  # Where each conversation's tokens end.

    def resumed(self, messages: Messages, variables: Any) -> tuple[list[int], Messages] | None:
        """The tokens of the longest conversation that `messages` extend, and the other messages."""
        for count, digest in reversed(list(enumerate(_digests(messages, variables), start=1))):
            if digest in self._ends:
                strand, end = self._ends[digest]
                return strand.tokens[:end], messages[count:]
        return None

    def add(self, prompt: list[int], turn: Completion) -> None:
        """It extends the branch that `prompt` starts with, or else is a new one."""
        strand = next((s for s in self._strands if prompt[: len(s.tokens)] == s.tokens), None)
        strand = strand or _Strand(list(prompt), len(prompt))
        self._strands = [*(other for other in self._strands if other is not strand), strand]
        read, count = prompt[len(strand.tokens) :], len(turn.token_ids)
        strand.tokens += read + turn.token_ids
        strand.logprobs += [0.0] * len(read) + turn.logprobs
        strand.is_sampled += [False] * len(read) + [True] * count
        strand.order += range(self.sampled_tokens, self.sampled_tokens + count)
        self.last_turn_start = len(prompt) - strand.prompt_length
        self.sampled_tokens, self.turns = self.sampled_tokens + count, self.turns + 1

    def name_latest(self, messages: Messages, variables: Any) -> None:
        """Notes the conversation that the latest turn's tokens stand for."""
        *_, digest = _digests(messages, variables)
        self._ends[digest] = self._strands[-1], len(self._strands[-1].tokens)

    def branches(self, truncated: bool) -> tuple[Branch, ...]:
        return tuple(strand.branch(truncated) for strand in self._strands)


def _digests(messages: Messages, variables: Any) -> Iterator[bytes]:
    """One for each length of conversation."""
    digest = hashlib.sha256(_in_order(variables).encode())
    for message in messages:
        digest.update(_in_order(_essence(message)).encode())
        yield digest.digest()


def _essence(message: Message) -> list[Any]:
    """What a client cannot change without changing the conversation. It may renumber calls."""
    role, content = message["role"], message["content"]
    if role != "assistant":
        return [role, content, message.get("name")]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [role, content.strip(), message.get("reasoning_content", "").strip(), calls]
