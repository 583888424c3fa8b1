"""Finds where a chat template put each part of a conversation, and which parts it left out.

The conversation is rendered a second time, with a numbered mark after each part. Searching for
the parts themselves would find "user" in a header, and rendering each prefix takes quadratic time.
"""

import re
from typing import Any, NamedTuple

from fp8lora.data.chat.messages import THOUGHT_KEYS, Message, Messages

_MARK = re.compile(r"fp8loramark(\d+)x")
# Templates look for a `</tool_response>` or `/nothink` that ends a user's message.
_LAST_SWITCH = re.compile(r"(</\w+>|/\w+)\Z")


class Part(NamedTuple):
    message: int  # Its index.
    kind: str  # "text", "thoughts" or "tool calls"


class Anchor(NamedTuple):
    """A place in the rendered text that lies within a message, at the end of a part."""

    position: int
    message: int
    kind: str


class MarkedChat:
    def __init__(self, messages: Messages) -> None:
        self._parts: list[Part] = []
        self.messages = [self._marked(index, message) for index, message in enumerate(messages)]

    def locate(self, marked_text: str, text: str) -> tuple[list[Anchor] | None, list[Part]]:
        """The anchors in `text`, in order, and the parts that are not there.

        `marked_text` is rendered from `self.messages`, and `text` from the original ones. The
        anchors are None if marking changed anything else.
        """
        positions, removed = dict[int, int](), 0
        for match in _MARK.finditer(marked_text):
            positions.setdefault(int(match[1]), match.start() - removed)
            removed += len(match[0])
        dropped = [part for number, part in enumerate(self._parts) if number not in positions]
        # Only the lengths, since a template may print the time.
        if len(marked_text) - removed != len(text):
            return None, dropped
        return [Anchor(at, *self._parts[n]) for n, at in positions.items()], dropped

    def _marked(self, index: int, message: Message) -> Message:
        marked = dict(message)
        if keys := [key for key in THOUGHT_KEYS if message.get(key, "").strip()]:
            mark = self._mark(index, "thoughts")  # A template reads one of the names.
            marked |= {key: _ending_in(message[key], mark) for key in keys}
        role, content = message["role"], message.get("content")
        if role == "assistant" and content is not None:
            marked["content"] = self._marked_reply(index, content, "tool_calls" in message)
        # Templates skip an empty instruction, but never an empty result.
        elif content is not None and (role == "tool" or str(content).strip()):
            marked["content"] = self._marked_input(index, content)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._marked_call(index, c) for c in message["tool_calls"]]
        return marked

    def _marked_input(self, index: int, content: Any) -> Any:
        if isinstance(content, str):
            body = content.rstrip()
            end = switch.start() if (switch := _LAST_SWITCH.search(body)) else len(body)
            return content[:end] + self._mark(index, "text") + content[end:]
        if content and isinstance(content, dict):
            *others, (key, value) = content.items()
            return {**dict(others), f"{key}{self._mark(index, 'text')}": value}
        if content and isinstance(content, list):
            return [*content[:-1], self._marked_input(index, content[-1])]
        return content

    def _marked_reply(self, index: int, content: str, has_calls: bool) -> str:
        thought, closing, answer = content.rpartition("</think>")
        if thought.replace("<think>", "").strip():
            thought = _ending_in(thought, self._mark(index, "thoughts"))
        if answer.strip() or not has_calls:
            answer = _ending_in(answer, self._mark(index, "text"))
        return thought + closing + answer

    def _marked_call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"] + self._mark(index, "tool calls")
        return {**call, "function": {**call["function"], "name": name}}

    def _mark(self, index: int, kind: str) -> str:
        self._parts.append(Part(index, kind))
        return f"fp8loramark{len(self._parts) - 1}x"


def _ending_in(text: str, mark: str) -> str:
    """The mark goes before trailing space, which a template may trim."""
    body = text.rstrip()
    return body + mark + text[len(body) :]
