"""Qwen3-VL, with its vision tower."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_NORM = "Qwen3VLTextRMSNorm"

FAMILY = Family(
    "qwen3_vl",
    "Qwen3VLTextModel",
    Layer(
        "Qwen3VLTextDecoderLayer",
        Attention(
            "Qwen3VLTextAttention",
            Norm("input_layernorm", _NORM),
            head_norms=(Norm("q_norm", _NORM), Norm("k_norm", _NORM)),
        ),
        GatedMLP("Qwen3VLTextMLP", Norm("post_attention_layernorm", _NORM)),
    ),
    position_axes=3,
)
