"""Qwen3.5 with experts, and with its vision tower."""

from .family import Family

FAMILY = Family("qwen3_5_moe")
