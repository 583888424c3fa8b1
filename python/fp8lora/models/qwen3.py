"""Qwen3: each query and key head has a norm."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "qwen3",
    "Qwen3Model",
    Layer(
        "Qwen3DecoderLayer",
        Attention(
            "Qwen3Attention",
            Norm("input_layernorm", "Qwen3RMSNorm"),
            head_norms=(Norm("q_norm", "Qwen3RMSNorm"), Norm("k_norm", "Qwen3RMSNorm")),
            window=lambda attention: attention.sliding_window,
        ),
        GatedMLP("Qwen3MLP", Norm("post_attention_layernorm", "Qwen3RMSNorm")),
    ),
)
