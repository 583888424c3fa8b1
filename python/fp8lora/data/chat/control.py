"""Keeps a control token that a message merely mentions, such as `<|im_end|>`, as text.

A seam is put inside it before the chat template runs. The text is later tokenized piece by piece,
from seam to seam, so the tokenizer never sees that token whole.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Set
from functools import partial
from typing import Any

from fp8lora.guards.nesting import map_texts

SEAM = f"seam{secrets.token_hex(8)}"  # No data holds it, and no template's escaping changes it.

_LEAD = "\n"
_RELAYED_RESULT = re.compile(r"(<tool_response>)(.*)(</tool_response>)", re.DOTALL)


class Quoting:
    """Which tokens stay text depends on who wrote it.

    A reply may hold any of the model's tokens but those `between_turns`. What people write may
    hold no `special` one either, though they use such plain tags as `<think>` on purpose. A call
    or a result may hold none of the template's `markup` at all. `ends` close a reply.
    """

    def __init__(
        self, *, ends: Set[str], between_turns: Set[str], special: Set[str], markup: Set[str]
    ) -> None:
        self._ends = ends
        self._in_reply = any_of(between_turns)
        self._in_text = any_of(between_turns | special)
        self._in_data = any_of(between_turns | special | markup | ends)

    def text(self, value: Any) -> Any:
        return _quoted(value, self._in_text)

    def data(self, value: Any) -> Any:
        return _quoted(value, self._in_data)

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        role, content = message["role"], message.get("content")
        if role == "assistant":
            return {key: self._part_of_reply(key, part) for key, part in message.items()}
        if role not in ("system", "developer", "user"):
            return self.data(message)
        if isinstance(content, str) and (relayed := _RELAYED_RESULT.fullmatch(content)):
            return message | {"content": relayed[1] + self.text(relayed[2]) + relayed[3]}
        return self.text(message)

    def _part_of_reply(self, key: str, part: Any) -> Any:
        if key == "tool_calls":
            return self.data(part)
        if key == "content" and isinstance(part, str):
            # Some data sets write the end of the turn out.
            for end in filter(part.rstrip().endswith, self._ends):
                at = part.rindex(end)
                return _quoted(part[:at], self._in_reply) + part[at:]
        return _quoted(part, self._in_reply)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def encode(tokenizer: Any, text: str, *, add_special_tokens: bool = False) -> list[int]:
    first, *others = text.split(SEAM)
    ids = tokenizer.encode(first, add_special_tokens=add_special_tokens, verbose=False)
    for piece in others:
        ids += _continuation(tokenizer, piece)[0]
    return ids


def offsets(tokenizer: Any, text: str) -> Iterator[tuple[int, int]]:
    """Where in `text` each of `encode`'s tokens starts and ends. It needs a fast tokenizer."""
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    position = 0
    for piece in text.split(SEAM):
        ids, lead = _continuation(tokenizer, piece) if position else (None, "")
        spans = tokenizer(lead + piece, **options)["offset_mapping"]
        shift = position - len(lead)
        for start, end in spans if ids is None else spans[len(spans) - len(ids) :]:
            yield start + shift, end + shift
        position += len(piece) + len(SEAM)


def _quoted(value: Any, tokens: re.Pattern[str]) -> Any:
    """`value` with a seam in each of the `tokens`, in whatever text it holds."""

    def with_seam(token: re.Match[str]) -> str:
        return token[0][0] + SEAM + tokens.sub(with_seam, token[0][1:])

    return map_texts(partial(tokens.sub, with_seam), value)


def _continuation(tokenizer: Any, piece: str) -> tuple[list[int], str]:
    """Its ids, and what they were made to follow: SentencePiece begins any text with a space."""
    lead, ids = encode(tokenizer, _LEAD), encode(tokenizer, _LEAD + piece)
    if ids[: len(lead)] == lead:
        return ids[len(lead) :], _LEAD
    return encode(tokenizer, piece), ""
