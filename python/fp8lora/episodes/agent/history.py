"""The tokens of an agent's rollout. Each that was sampled is in one branch, after what it saw."""

import hashlib
import json
from typing import Any

import numpy as np

from fp8lora.data.chat.messages import Message, Messages
from fp8lora.episodes.episode import Branch, Transcript
from fp8lora.rollout.protocol import Completion

_in_order = json.JSONEncoder(sort_keys=True).encode


class History:
    def __init__(self) -> None:
        self.sampled_tokens = self.turns = self.last_turn_start = 0
        # Each branch, with its `order`. The last has the latest turn.
        self._strands: dict[Transcript, list[int]] = {}
        self._ends: dict[bytes, tuple[Transcript, int]] = {}  # Where each conversation ends.
        self._digest = hashlib.sha256()  # Of the latest request.

    def resumed(self, messages: Messages, variables: Any) -> tuple[list[int], Messages] | None:
        """The tokens of the longest conversation that `messages` extend, and the other messages."""
        self._digest = hashlib.sha256(_in_order(variables).encode())
        for count, digest in reversed(list(enumerate(map(self._extended, messages), start=1))):
            if digest in self._ends:
                strand, end = self._ends[digest]
                return strand.tokens[:end], messages[count:]
        return None

    def add(self, prompt: list[int], turn: Completion) -> None:
        """It extends the branch that `prompt` starts with, or else is a new one."""
        strand = next((s for s in self._strands if prompt[: len(s.tokens)] == s.tokens), None)
        strand, first = strand or Transcript(prompt), self.sampled_tokens
        self.sampled_tokens, self.turns = first + len(turn.token_ids), self.turns + 1
        self._strands[strand] = [*self._strands.pop(strand, ()), *range(first, self.sampled_tokens)]
        strand.add(prompt[len(strand.tokens) :])
        strand.add(turn.token_ids, turn.logprobs)
        self.last_turn_start = len(prompt) - len(strand.prompt)

    def name_latest(self, reply: Message) -> None:
        """Notes that the latest turn's tokens stand for the request last `resumed`, and `reply`."""
        *_, latest = self._strands
        self._ends[self._extended(reply)] = latest, len(latest.tokens)

    def branches(self, truncated: bool) -> tuple[Branch, ...]:
        return tuple(
            Branch(strand.prompt, strand.completion(truncated), np.array(order))
            for strand, order in self._strands.items()
        )

    def _extended(self, message: Message) -> bytes:
        self._digest.update(_in_order(_essence(message)).encode())
        return self._digest.digest()


def _essence(message: Message) -> list[Any]:
    """What a client cannot change without changing the conversation. It may renumber calls."""
    role, content = message["role"], message["content"]
    if role != "assistant":
        return [role, content, message.get("name")]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [role, content.strip(), message.get("reasoning_content", "").strip(), calls]
