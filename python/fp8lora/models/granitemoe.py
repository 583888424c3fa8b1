"""Granite with experts."""

from fp8lora.models.family import Attention, Family, Layer, Mixture, Norm

FAMILY = Family(
    "granitemoe",
    "GraniteMoeModel",
    Layer(
        "GraniteMoeDecoderLayer",
        Attention("GraniteMoeAttention", Norm("input_layernorm", "GraniteMoeRMSNorm")),
        Mixture(
            "GraniteMoeMoE",
            Norm("post_attention_layernorm", "GraniteMoeRMSNorm"),
            "GraniteMoeTopKRouter",
            attribute="block_sparse_moe",
            router="router",
        ),
        multiplier="residual_multiplier",
    ),
    embedding_multiplier="embedding_multiplier",
)
