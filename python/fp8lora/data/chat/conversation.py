"""A row's messages as the template writes them, and which characters of that are the model's."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, eq
from typing import Any, NamedTuple

from fp8lora.data.chat.control import any_of
from fp8lora.data.chat.marks import Anchor, MarkedChat
from fp8lora.data.chat.messages import Messages, read_variables
from fp8lora.data.chat.template import ChatTemplate
from fp8lora.data.rows import Row, RowWarnings


class Turn(NamedTuple):
    """From the end of the generation prompt through the end-of-turn tag."""

    message: int
    start: int
    end: int


@dataclass(frozen=True)
class Chat:
    template: ChatTemplate
    messages: Messages
    variables: dict[str, Any]
    text: str
    anchors: list[Anchor] | None

    def turns(self) -> list[Turn] | None:
        """The assistant's, or None if they cannot be told. One that opens the chat is no reply."""
        if self.anchors is None:
            return None
        template, messages, text = self.template, self.messages, self.text
        tags = template.turn_ends.closing
        closing = any_of(tags)
        roles = {message["role"] for message in messages}
        openings = {role: template.opening(role, self.variables) for role in roles}
        header = openings.get("assistant") or ()
        # The search for a turn's start begins after the tag that closed the one before.
        header = header[next((i + 1 for i, piece in enumerate(header) if piece in tags), 0) :]
        openings["assistant"] = header

        runs = [list(run) for _, run in itertools.groupby(self.anchors, attrgetter("message"))]
        limits = [*(run[0].position for run in runs[1:]), len(text)]
        turns, cursor, previous = [], 0, -1
        for run, limit in zip(runs, limits, strict=False):
            index, inside, end = run[0].message, run[0].position, run[-1].position
            if messages[index]["role"] == "assistant":
                # An empty message has no anchor, and Gemma 4 puts a tool's result inside the turn.
                earlier = (i for i in (max(index - 1, previous), previous) if i >= 0)
                shown = (openings[messages[i]["role"]] for i in earlier)
                opening = next((pieces for pieces in shown if pieces is not None), header)
                if any(messages[i]["role"] == "assistant" for i in range(previous + 1, index)):
                    # The template left that turn empty.
                    ends = (tag.end() for tag in closing.finditer(text, cursor, inside))
                    cursor, opening = max(ends, default=cursor), header
                if closed := closing.search(text, end, limit):
                    end = closed.end()
                elif run[-1].kind == "tool calls":  # Its arguments follow the anchor.
                    return None
                if index:
                    turns.append(Turn(index, _after(opening, text, cursor, inside), end))
            cursor, previous = end, index
        return turns


def render_chat(
    template: ChatTemplate, row: Row, messages: Messages, warn: RowWarnings, *, as_prompt: bool
) -> Chat:
    """A prompt is left open for the model. Anything else is closed, so that it learns to stop."""
    fitted = [template.fitted(message) for message in messages]
    messages = [template.quoting.message(message) for message in fitted]
    if messages != fitted:
        number = list(map(eq, messages, fitted)).index(False) + 1
        warn(row, f"message {number} spells out a control token, which stays text", kind="quoted")
    variables, marked = read_variables(row, warn), MarkedChat(messages)
    ends_in_reply = messages[-1]["role"] == "assistant"
    options = {}
    if as_prompt:
        # A prompt that ends in the assistant's turn is an answer begun for it.
        options["continue_final_message" if ends_in_reply else "add_generation_prompt"] = True
    try:
        text = template.render(messages, variables, **options)
    except Exception as error:  # A template is a program, and raises what it likes.
        raise row.error(f"the tokenizer's chat template failed: {error}") from error
    try:
        anchors, dropped = marked.locate(
            template.render(marked.messages, variables, **options), text
        )
    except Exception:
        anchors, dropped = None, []
        warn(row, f"cannot check whether {template.name} shows every message")

    for index, kind in dropped:
        role = messages[index]["role"]
        problem = f"{template.name} leaves out the {kind} of message {index + 1} ({role!r:.40})"
        warn(row, problem, kind=(kind, role, index + 1 == len(messages)))
    for name in template.unused(variables):
        warn(row, f"{template.name} does not use {name!r}")
    ends = template.turn_ends
    if not template.stop_token_ids:
        warn(row, f"{template.name} ends turns with no single token, so only the model's stop it")
    if ends_in_reply and not as_prompt:
        text += (
            ends.missing_after_call if "tool_calls" in messages[-1] else ends.missing_after_reply
        )
    return Chat(template, messages, variables, text, anchors)


def _after(opening: Sequence[str], text: str, start: int, limit: int) -> int:
    """Where the most of `opening` ends. A turn may lack its last part, such as `<think>`."""
    found, end = start, start
    for prefix in itertools.accumulate(opening):
        found = text.find(prefix, found, limit)
        if found < 0:
            break
        if prefix.strip():
            end = found + len(prefix)
    return end
