"""Qwen2.5-VL, with its vision tower."""

from operator import attrgetter

from fp8lora.models.family import Attention, Family, GatedMLP, Layer

FAMILY = Family(
    "qwen2_5_vl",
    "Qwen2_5_VL",
    Layer(Attention(window=attrgetter("sliding_window")), GatedMLP("Qwen2MLP")),
    decoder="TextModel",
    position_axes=3,
)
