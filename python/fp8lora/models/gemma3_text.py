"""Gemma 3's text model. The fused layer lacks its GELU, and its norms' offset and places."""

from typing import Any

from .family import Family


def _obstacle(config: Any) -> str | None:
    return "the model's attention is bidirectional" if config.use_bidirectional_attention else None


FAMILY = Family("gemma3_text", obstacle=_obstacle)
