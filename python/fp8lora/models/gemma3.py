"""Gemma 3: a norm on both sides of each sublayer, and a window in most layers."""

from functools import partial
from operator import attrgetter
from typing import Any

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_norm = partial(Norm, offset=1.0)


def _obstacle(config: Any) -> str | None:
    return "the model's attention is bidirectional" if config.use_bidirectional_attention else None


FAMILY = Family(
    "gemma3_text",
    "Gemma3",
    Layer(
        Attention(
            norm=_norm("input_layernorm"),
            norm_after=_norm("post_attention_layernorm"),
            head_norms=(_norm("q_norm"), _norm("k_norm")),
            window=attrgetter("sliding_window"),
        ),
        GatedMLP(
            norm=_norm("pre_feedforward_layernorm"), norm_after=_norm("post_feedforward_layernorm")
        ),
    ),
    decoder="TextModel",
    embedding="TextScaledWordEmbedding",
    package="gemma3",
    obstacle=_obstacle,
)
WITH_TOWER = Family("gemma3")
