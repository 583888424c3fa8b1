"""Qwen3-VL. On text, the three axes of its rotary embedding share one position."""

from .family import Family

FAMILY = Family("qwen3_vl")
