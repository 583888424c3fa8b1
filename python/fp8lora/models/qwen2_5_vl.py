"""Qwen2.5-VL, with its vision tower."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "qwen2_5_vl",
    "Qwen2_5_VLTextModel",
    Layer(
        "Qwen2_5_VLDecoderLayer",
        Attention(
            "Qwen2_5_VLAttention",
            Norm("input_layernorm", "Qwen2_5_VLRMSNorm"),
            window=lambda attention: attention.sliding_window,
        ),
        GatedMLP("Qwen2MLP", Norm("post_attention_layernorm", "Qwen2_5_VLRMSNorm")),
    ),
    position_axes=3,
)
