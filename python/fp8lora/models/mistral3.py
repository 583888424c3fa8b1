"""Ministral 3 and Mistral Small 3, with their vision tower."""

from fp8lora.models.family import Family

FAMILY = Family("mistral3")
