"""Gemma 4's text model. The fused layer lacks Gemma 3's parts, and its shared keys and values."""

from typing import Any

from .family import Family


def _obstacle(config: Any) -> str | None:
    is_causal = config.use_bidirectional_attention != "all"  # "vision" leaves text as it is
    return None if is_causal else "the model's attention is bidirectional"


FAMILY = Family("gemma4_text", obstacle=_obstacle)
