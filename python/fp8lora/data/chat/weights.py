"""Whether a message is to be learned from, in the words of each tool that writes such data."""

from collections.abc import Mapping
from typing import Any

WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train", "training")


def is_taught(message: Mapping[str, Any]) -> bool:
    return "0" not in _weights(message)


def has_other_weight(message: Mapping[str, Any]) -> bool:
    """Whether it asks for more than on or off."""
    return bool(_weights(message) - {"0", "1"})


def _weights(message: Mapping[str, Any]) -> set[str]:
    """Tables turn 0 into 0.0, and false into text."""
    texts = (str(message[key]).strip().lower() for key in WEIGHT_KEYS if key in message)
    names = {"false": "0", "true": "1", "none": "1", "nan": "1", "": "1"}
    return {names.get(text, text.removesuffix(".0")) for text in texts}
