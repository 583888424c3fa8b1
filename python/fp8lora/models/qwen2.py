"""Qwen2 and Qwen2.5: each layer may have a sliding window."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "qwen2",
    "Qwen2Model",
    Layer(
        "Qwen2DecoderLayer",
        Attention(
            "Qwen2Attention",
            Norm("input_layernorm", "Qwen2RMSNorm"),
            window=lambda attention: attention.sliding_window,
        ),
        GatedMLP("Qwen2MLP", Norm("post_attention_layernorm", "Qwen2RMSNorm")),
    ),
)
