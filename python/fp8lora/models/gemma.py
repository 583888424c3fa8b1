"""The first Gemma. The fused layer lacks its GELU and its norms' offset."""

from .family import Family

FAMILY = Family("gemma")
