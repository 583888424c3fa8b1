"""Qwen3-VL, with its vision tower."""

from fp8lora.models.family import HEAD_NORMS, Attention, Family, Layer

FAMILY = Family("qwen3_vl", "Qwen3VLText", Layer(Attention(head_norms=HEAD_NORMS)), position_axes=3)
