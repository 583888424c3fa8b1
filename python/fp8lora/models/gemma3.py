"""Gemma 3 with its vision tower."""

from fp8lora.models.family import Family

FAMILY = Family("gemma3")
