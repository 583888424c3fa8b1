"""Gemma 3's text model: a norm on both sides of each sublayer, and a window in most layers."""

from functools import partial
from typing import Any

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_norm = partial(Norm, class_name="Gemma3RMSNorm", offset=1.0)


def _obstacle(config: Any) -> str | None:
    return "the model's attention is bidirectional" if config.use_bidirectional_attention else None


FAMILY = Family(
    "gemma3_text",
    "Gemma3TextModel",
    Layer(
        "Gemma3DecoderLayer",
        Attention(
            "Gemma3Attention",
            _norm("input_layernorm"),
            _norm("post_attention_layernorm"),
            head_norms=(_norm("q_norm"), _norm("k_norm")),
            window=lambda attention: attention.sliding_window,
        ),
        GatedMLP(
            "Gemma3MLP", _norm("pre_feedforward_layernorm"), _norm("post_feedforward_layernorm")
        ),
    ),
    embedding="Gemma3TextScaledWordEmbedding",
    package="gemma3",
    obstacle=_obstacle,
)
