"""Finds the final answer in a text, and tells mathematics from words."""

import re
from decimal import Decimal
from typing import NamedTuple
from unicodedata import normalize

# How each family of models opens and closes its thoughts.
_THOUGHT_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final",
}

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?",
    re.ASCII,
)
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|\\,|,\\!) ?(?=\d{3}(?!\d))")
_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHED = re.compile(r"####(.*)")
_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$((?:[^$\\\n]|\\.)+)\$|\\[(\[]((?:(?!\\[(\[]).)+?)\\[)\]]", re.DOTALL
)
_EXPRESSION = re.compile(r"\S+(?: (?:[-+*/^=\u00d7\u00b7]|\\times|\\cdot) \S+)*")
# What makes a number only a part of its expression. A bare hyphen may be a dash.
_OPERATION = re.compile(
    r"[\\^\u221a\u03c0\u00b2\u00b3]|sqrt|[\d)] ?[/+*\u00d7\u00b7] ?[\d(]|\d - \d|\b[a-z] ?[/+] ?\d"
)
_NOT_WORDS = re.compile(
    r"\\(?:text|mbox|mathrm|operatorname|begin|end)\w*\s*\{[^{}]*\}|\\[a-zA-Z]+"
    r"|(?<![a-z])(?:sqrt|sin|cos|tan|log|exp|and)(?![a-z])"
)
_WORD = re.compile(r"(?<![\w^+*/(-])[^\W\d_]{3,}|[^\W\d_]{4,}|\b(?:[Ii][st]|[Ss]o|of)\b")
# A date, a time, a version or a code, such as B12: arithmetic would find false equals.
_LABEL = re.compile(r"\d+([-/:.])\d+\1\d+|\d+-\d+|[A-Z]+\d\w*")
_SIGN_OF_MATHEMATICS = re.compile(r"[\d\\^=+\u03c0]|\b[a-z] ?[-/] ?[a-z]\b")
_QUANTITY = re.compile(r"\d|\\(?:pi|infty|d?frac|sqrt)")
_LEAD_IN = re.compile(r"\A\\text\{[^{}\d]*\}\s*(?=[-\d\\])")  # \text{The answer is }7
_TEXT_COMMAND = re.compile(r"\\(?:text|mathrm|mathbf)\w*\{([^{}]*)\}")


class Answer(NamedTuple):
    text: str
    is_marked: bool  # By a box, tags or ####. Otherwise it is all that follows the thoughts.


def is_still_thinking(prompt_end: str, completion: str) -> bool:
    """Whether thoughts that the completion opened, or the prompt's last words did, never close."""
    return any(
        (opening in completion or prompt_end.rstrip().endswith(opening))
        and closing not in completion.rpartition(opening)[2]
        for opening, closing in _THOUGHT_TAGS.items()
    )


def final_answer(text: str) -> Answer:
    text = normalize("NFC", text).replace("\N{MINUS SIGN}", "-")
    text = _LATEX_THOUSANDS.sub(",", text.rpartition("</think>")[2].partition("<think>")[0])
    marked = _boxed(text) or _TAGGED.findall(text) or _hashed(text)
    answer = (marked or [text])[-1].strip().removesuffix(".")
    answer = _LEAD_IN.sub("", answer.removeprefix("**").removesuffix("**"))
    if delimited := _DELIMITED.fullmatch(answer):
        return Answer("".join(delimited.groups("")).strip(), True)
    return Answer(answer, bool(marked))


def number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def last_number(text: str) -> Decimal | None:
    return number((_NUMBER.findall(text) or [""])[-1])


def words(text: str) -> list[str]:
    """What counts when answers are compared as text."""
    return _TEXT_COMMAND.sub(r"\1", text).casefold().split()


def has_words(text: str) -> bool:
    """To a parser, any word is a product of variables, and equal to its anagrams."""
    return bool(_WORD.search(_NOT_WORDS.sub(" ", text)))


def is_mathematics(text: str) -> bool:
    if _LABEL.fullmatch(text) or has_words(text):
        return False
    return bool(_SIGN_OF_MATHEMATICS.search(_TEXT_COMMAND.sub(_only_digits, text)))


def last_expression(prose: str) -> str | None:
    """The last mathematics in `prose`, unless that is a plain number."""
    candidates = [
        (match.end(), "".join(match.groups("")))
        for match in _DELIMITED.finditer(prose)
        if _QUANTITY.search(match[0]) and is_mathematics(match[0])
    ]
    end, delimited = candidates[-1] if candidates else (0, None)
    later = [run for run in _EXPRESSION.findall(prose, end) if _QUANTITY.search(run)]
    if not later:
        return delimited
    last = later[-1].rpartition("=")[2].lstrip(" *$").rstrip(" *$.,;:!?\\")
    return last if _OPERATION.search(last) and is_mathematics(last) else None


def _only_digits(command: re.Match[str]) -> str:
    return command[1] if number(command[1].strip()) is not None else ""


def _boxed(text: str) -> list[str]:
    """The last whole box's content. One that was cut off is an empty answer."""
    starts: list[int | None] = []
    last = None
    for match in _BRACES.finditer(text):
        if match[0] == "}" and starts:
            if (start := starts.pop()) is not None:
                last = slice(start, match.start())
        elif match[0] == "{":
            starts.append(None)
        elif len(match[0]) > 2:
            starts.append(match.end())
    return [text[last]] if last else [""] * any(starts)


def _hashed(text: str) -> list[str]:
    """Markdown's headings begin with #### too, but hold words and have more text below."""
    end = len(text.rstrip())
    lines = _HASHED.finditer(text)
    return [line[1] for line in lines if line.end() >= end or is_mathematics(line[1].strip())]
