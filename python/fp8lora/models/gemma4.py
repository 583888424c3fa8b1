"""Gemma 4 with its towers."""

from fp8lora.models.family import Family

FAMILY = Family("gemma4")
