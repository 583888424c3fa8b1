"""Keeps a control token that a message merely mentions, such as `<|im_end|>`, as text.

A seam is put inside it before the chat template runs. The text is later tokenized piece by piece,
from seam to seam, so the tokenizer never sees that token whole.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

SEAM = f"seam{secrets.token_hex(8)}"  # No data holds it, and no template's escaping changes it.

_LEAD = "\n"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def quoted(value: Any, tokens: re.Pattern[str]) -> Any:
    """`value` with a seam in each of the `tokens`, in whatever text it holds."""
    if isinstance(value, str):
        return tokens.sub(lambda token: token[0][0] + SEAM + quoted(token[0][1:], tokens), value)
    if isinstance(value, Mapping):
        return {quoted(key, tokens): quoted(part, tokens) for key, part in value.items()}
    return [quoted(part, tokens) for part in value] if isinstance(value, list) else value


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


def _continuation(tokenizer: Any, piece: str) -> tuple[list[int], str]:
    """Its ids, and what they were made to follow: SentencePiece begins any text with a space."""
    lead, ids = encode(tokenizer, _LEAD), encode(tokenizer, _LEAD + piece)
    if ids[: len(lead)] == lead:
        return ids[len(lead) :], _LEAD
    return encode(tokenizer, piece), ""
