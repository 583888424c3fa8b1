"""Gemma 4 with its towers."""

from .family import Family

FAMILY = Family("gemma4")
