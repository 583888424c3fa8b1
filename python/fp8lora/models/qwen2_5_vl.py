"""Qwen2.5-VL. On text, the three axes of its rotary embedding share one position."""

from .family import Family

FAMILY = Family("qwen2_5_vl")
