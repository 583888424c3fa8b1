"""Mistral: one sliding window, if any, for every layer."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "mistral",
    "MistralModel",
    Layer(
        "MistralDecoderLayer",
        Attention(
            "MistralAttention",
            Norm("input_layernorm", "MistralRMSNorm"),
            window=lambda attention: attention.config.sliding_window,
        ),
        GatedMLP("MistralMLP", Norm("post_attention_layernorm", "MistralRMSNorm")),
    ),
)
