"""Qwen3: each query and key head has a norm."""

from operator import attrgetter

from fp8lora.models.family import HEAD_NORMS, Attention, Family, Layer

FAMILY = Family(
    "qwen3", "Qwen3", Layer(Attention(head_norms=HEAD_NORMS, window=attrgetter("sliding_window")))
)
