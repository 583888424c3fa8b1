"""A reward for tasks with one right answer."""

import re
from decimal import Decimal
from typing import Any
from unicodedata import normalize

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?", re.ASCII)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHED = re.compile(r"####(.*)")


def accuracy(completions: list[Any], answer: list[Any], **unused: Any) -> list[float | None]:
    """1 where the completion's final answer is the row's `answer`, and 0 where it is not.

    The final answer is the last one in `\\boxed{}`, in `<answer>` tags or after `####`, or else
    the whole text. If `answer` is a number, the last number there must equal it. Otherwise the
    text must, but for letter case, spacing and a full stop. A row with no answer gets no reward.
    """
    texts = (c if isinstance(c, str) else c[-1]["content"] for c in completions)
    return [_grade(text, expected) for text, expected in zip(texts, answer, strict=True)]


def _grade(completion: str, answer: Any) -> float | None:
    if answer is None or not str(answer).strip():
        return None
    if isinstance(answer, float):
        answer = format(Decimal(str(answer)), "f")  # Not 1e-05.
    given, expected = _final_answer(completion), _final_answer(str(answer))
    if _NUMBER.fullmatch(expected):
        numbers = _NUMBER.findall(given)
        return float(bool(numbers) and _value(numbers[-1]) == _value(expected))
    return float(given.casefold().split() == expected.casefold().split())


def _final_answer(text: str) -> str:
    text = normalize("NFC", text).rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-")
    marked = _BOXED.findall(text) or _TAGGED.findall(text) or _HASHED.findall(text) or [text]
    return marked[-1].strip().removesuffix(".")


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
