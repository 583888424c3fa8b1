"""Granite with experts."""

from .family import Attention, Family, Layer, Mixture, Norm

FAMILY = Family(
    "granitemoe",
    "GraniteMoeModel",
    Layer(
        "GraniteMoeDecoderLayer",
        Attention("GraniteMoeAttention", Norm("input_layernorm", "GraniteMoeRMSNorm")),
        Mixture(Norm("post_attention_layernorm", "GraniteMoeRMSNorm"), "block_sparse_moe"),
        multiplier="residual_multiplier",
    ),
    embedding_multiplier="embedding_multiplier",
    logit_divisor="logits_scaling",
)
