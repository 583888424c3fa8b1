"""Gemma 3's text model. The fused layer lacks its GELU, and its norms' offset and places."""

from typing import Any

from .family import Family


def _obstacle(config: Any) -> str | None:
    if config.use_bidirectional_attention:
        return "the model's attention is bidirectional"
    return None if config.final_logit_softcapping is None else "the model caps its logits"


FAMILY = Family("gemma3_text", "Gemma3ForCausalLM", package="gemma3", obstacle=_obstacle)
