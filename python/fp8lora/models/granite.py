"""Granite: Llama, with multipliers on its embeddings, its updates and its logits."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "granite",
    "GraniteModel",
    Layer(
        "GraniteDecoderLayer",
        Attention("GraniteAttention", Norm("input_layernorm", "GraniteRMSNorm")),
        GatedMLP("GraniteMLP", Norm("post_attention_layernorm", "GraniteRMSNorm")),
        multiplier="residual_multiplier",
    ),
    embedding_multiplier="embedding_multiplier",
)
