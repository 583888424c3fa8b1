"""Which characters of a rendered conversation the model would have written itself."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fp8lora.data.chat.control import any_of
from fp8lora.data.chat.marks import Anchor
from fp8lora.data.chat.messages import Messages
from fp8lora.data.chat.template import ChatTemplate


class Turn(NamedTuple):
    """From the end of the generation prompt through the end-of-turn tag."""

    message: int
    start: int
    end: int


def assistant_turns(
    template: ChatTemplate,
    messages: Messages,
    variables: Mapping[str, Any],
    text: str,
    anchors: list[Anchor],
) -> list[Turn] | None:
    """None if a turn's end cannot be told. One that opens the conversation is no reply."""
    tags = template.turn_ends.closing
    closing = any_of(tags)
    roles = {message["role"] for message in messages}
    openings = {role: template.opening(role, variables) for role in roles}
    header = openings.get("assistant") or ()
    # The search for a turn's start begins after the tag that closed the one before.
    header = header[next((i + 1 for i, piece in enumerate(header) if piece in tags), 0) :]
    openings["assistant"] = header

    runs = [list(run) for _, run in itertools.groupby(anchors, key=lambda anchor: anchor.message)]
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
