"""A reward for tasks with one right answer."""

import logging
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from fp8lora.data.files.literals import parse_literal
from fp8lora.data.rows import Row
from fp8lora.rewards import answers, quantities

logger = logging.getLogger(__name__)

MAX_LIKELY_WORDS = 30

_SAVED_AS_TEXT = ('{"', "{'", '["', "['")


def accuracy(
    completions: list[Any],
    answer: list[Any],
    *,
    still_thinking: list[bool] | None = None,
    **unused: Any,
) -> list[float | None]:
    """1 where the completion's final answer is the row's `answer`, and 0 where it is not.

    The final answer is the last one in `\\boxed{}`, in `<answer>` tags or after `####`, or else
    the text that follows any thoughts. Mathematics must be equal in value. Other text must be
    equal but for letter case, spacing and a full stop. A row with no answer gets no reward.
    """
    texts = list(map(_last_words, completions))
    cases = zip(texts, map(_expected, answer), still_thinking or [False] * len(texts), strict=True)
    return [
        None if expected is None else float(not is_thinking and _is_right(text, expected))
        for text, expected, is_thinking in cases
    ]


def check_answers(rows: Sequence[Row]) -> None:
    """Refuses rows on which `accuracy` would pay nothing, whatever the model wrote."""
    missing, long = [], []
    for row in rows:
        try:
            expected = _expected(row.get("answer"))
        except ValueError as error:
            raise row.error(str(error)) from None
        if expected is None:
            missing.append(row)
        elif len(expected.split()) > MAX_LIKELY_WORDS and not quantities.is_mathematics(expected):
            long.append(row)
    if rows and not any("answer" in row for row in rows):
        raise rows[0].error(
            f"the accuracy reward needs an 'answer' column, and the row has {list(rows[0])}. "
            "Rename one, as in solution=answer, or use a reward function of your own"
        )
    if missing:
        logger.warning(
            "%d rows have no answer, so accuracy gives them no reward. The first is %s.",
            *(len(missing), missing[0].origin),
        )
    if long:
        logger.warning(
            "%d answers are long texts with no \\boxed{} or ####, which accuracy pays for only "
            "word for word. The first is in %s.",
            *(len(long), long[0].origin),
        )


def _expected(answer: Any) -> str | None:
    """The final answer that a row's value holds, or None if it is empty."""
    value = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(value, str) and value.lstrip().startswith(_SAVED_AS_TEXT):
        # Any other JSON may be the very text that the model is to write.
        saved = parse_literal(value)
        is_wrapper = isinstance(saved, dict) and "ground_truth" in saved
        if is_wrapper or (isinstance(saved, list) and (len(saved) == 1 or "['" in value)):
            value = saved
    if isinstance(value, Mapping) and "ground_truth" in value:  # As verl has it.
        return _expected(value["ground_truth"])
    if isinstance(value, list | tuple) and len(value) == 1:
        return _expected(value[0])
    if value is None or not str(value).strip():
        return None
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return format(Decimal(str(value)), "f")
    is_usable = isinstance(value, str | Real) and not isinstance(value, float)
    if is_usable and (text := answers.final_answer(str(value)).text):
        return text
    raise ValueError(
        f"the accuracy reward cannot use the answer {answer!r:.60}. Give one text or finite "
        "number, or None for no reward"
    )


def _last_words(completion: Any) -> str:
    """What the model said last, unless it went on to call a tool. Thoughts have other fields."""
    if isinstance(completion, str):
        return completion
    last = completion[-1] if completion else {}
    if not isinstance(last, Mapping):
        raise ValueError("the accuracy reward needs text, and so a tokenizer: it got token ids")
    is_call = last.get("tool_calls") or last.get("function_call") or last.get("malformed_call")
    if is_call or last.get("role", "assistant") != "assistant":
        return ""
    if isinstance(content := last.get("content") or "", str):
        return content
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _is_right(completion: str, expected: str) -> bool:
    # The task may be to write a call.
    if answers.uses_a_tool(completion) and not answers.uses_a_tool(expected):
        return False
    given = answers.final_answer(completion)
    if given.text == expected:
        return True
    if not quantities.is_mathematics(expected):
        readings = given.text, answers.stated_choice(given) or given.text
        return any(quantities.is_same_text(expected, each) for each in readings)
    stated = answers.stated_quantity(given, wants_number=quantities.is_number(expected))
    readings = stated, answers.claimed_quantity(given) or stated
    return all(quantities.is_same_quantity(expected, each) for each in dict.fromkeys(readings))
