"""Whether a message is to be learned from, in the words of each tool that writes such data."""

import re
from collections.abc import Mapping
from typing import Any

CHAT_COLUMNS = ("prompt", "completion", "messages")
# A ShareGPT turn's, once it is a message. Checkpoints' digests of rows have never covered it.
SHAREGPT_WEIGHT = "sharegpt_weight"
WEIGHT_KEYS = (
    *("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", SHAREGPT_WEIGHT),
)


def is_taught(message: Mapping[str, Any]) -> bool:
    return "0" not in _weights(message)


def switched_on(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with every message taught. It equals `row` if they all are."""

    def taught(message: Any) -> Any:
        is_off = isinstance(message, Mapping) and not is_taught(message)
        return without_weight(message) if is_off else message

    chats = (name for name in CHAT_COLUMNS if type(row.get(name)) is list)
    return {**row, **{name: list(map(taught, row[name])) for name in chats}}


def without_weight(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in WEIGHT_KEYS}


def has_other_weight(message: Mapping[str, Any]) -> bool:
    """Whether it asks for more than on or off."""
    return bool(_weights(message) - {"0", "1"})


def _weights(message: Mapping[str, Any]) -> set[str]:
    """Tables turn 0 into 0.0, and false into text."""
    texts = (str(message[key]).strip().lower() for key in WEIGHT_KEYS if key in message)
    names = {"false": "0", "no": "0"} | dict.fromkeys(("true", "yes", "none", "nan", ""), "1")
    return {names.get(text, re.sub(r"\.0*$", "", text)) for text in texts}
