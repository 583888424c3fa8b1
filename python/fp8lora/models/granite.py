"""Granite: Llama, with multipliers on its embeddings, its updates and its logits."""

from fp8lora.models.family import Family, Layer, Mixture

FAMILY = Family(
    "granite",
    "Granite",
    Layer(multiplier="residual_multiplier"),
    embedding_multiplier="embedding_multiplier",
)
WITH_EXPERTS = Family(
    "granitemoe",
    "GraniteMoe",
    Layer(
        feed_forward=Mixture("MoE", attribute="block_sparse_moe", router="router"),
        multiplier="residual_multiplier",
    ),
    embedding_multiplier="embedding_multiplier",
)
