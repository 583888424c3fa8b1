"""Qwen2 and Qwen2.5: each layer may have a sliding window."""

from operator import attrgetter

from fp8lora.models.family import Attention, Family, Layer

FAMILY = Family("qwen2", "Qwen2", Layer(Attention(window=attrgetter("sliding_window"))))
