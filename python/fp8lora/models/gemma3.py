"""Gemma 3 with its vision tower."""

from .family import Family

FAMILY = Family("gemma3")
