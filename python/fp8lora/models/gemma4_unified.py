"""The Gemma 4 that embeds images and sound with no encoder."""

from fp8lora.models.family import Family

FAMILY = Family("gemma4_unified")
