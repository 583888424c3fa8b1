"""Granite. The fused layer lacks the multiplier on its residual branches."""

from .family import Family

FAMILY = Family("granite")
