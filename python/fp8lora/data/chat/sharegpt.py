"""ShareGPT's layout of a conversation: `conversations`, of turns with `from` and `value`."""

from typing import Any

from fp8lora.data.chat.weights import SHAREGPT_WEIGHT, is_taught
from fp8lora.data.files.literals import parse_literal

ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "assistant", "model", "bard", "bing", "ai", "bot"), "assistant"
    ),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "system": "system",
}


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "from" in value and "role" not in value


def as_messages(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Raises a `ValueError` that names the turn."""
    messages: list[dict[str, Any]] = []
    for number, turn in enumerate(turns, start=1):
        speaker, value = str(turn["from"]).strip().lower(), turn.get("value")
        if value is None:
            raise ValueError(f"turn {number} has no 'value'")
        if speaker == "function_call":
            messages.append(
                {"role": "assistant", "content": "", "tool_calls": _calls(value, number)}
            )
        elif speaker in ROLES:
            messages.append({"role": ROLES[speaker], "content": value})
        else:
            known = [*ROLES, "function_call"]
            raise ValueError(f"turn {number} is from {speaker!r:.40}, which is none of {known}")
        if messages[-1]["role"] == "assistant" and not is_taught(turn):
            messages[-1][SHAREGPT_WEIGHT] = 0
    return messages


def _calls(value: Any, number: int) -> list[dict[str, Any]]:
    parsed = parse_literal(value) if isinstance(value, str) else value
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not (calls and all(isinstance(call, dict) and "name" in call for call in calls)):
        raise ValueError(f"turn {number} is a function_call, but names no function: {value!r:.60}")
    return [{"type": "function", "function": call} for call in calls]
