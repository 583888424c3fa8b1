"""Ministral 3 with no vision tower. Its queries grow with their position."""

from typing import Any

from torch import Tensor

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm


def _query_scale(attention: Any, positions: Tensor) -> Tensor:
    rope = attention.config.rope_parameters
    spans = positions // rope["original_max_position_embeddings"]
    return 1 + rope["llama_4_scaling_beta"] * (1 + spans).log()


FAMILY = Family(
    "ministral3",
    "Ministral3Model",
    Layer(
        "Ministral3DecoderLayer",
        Attention(
            "Ministral3Attention",
            Norm("input_layernorm", "Ministral3RMSNorm"),
            window=lambda attention: attention.config.sliding_window,
            query_scale=_query_scale,
        ),
        GatedMLP("Ministral3MLP", Norm("post_attention_layernorm", "Ministral3RMSNorm")),
    ),
)
