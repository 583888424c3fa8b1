"""Qwen3.5 with its vision tower."""

from fp8lora.models.family import Family

FAMILY = Family("qwen3_5")
