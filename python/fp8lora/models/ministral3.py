"""Ministral 3 with no vision tower. The fused layer cannot scale queries by their position."""

from .family import Family

FAMILY = Family("ministral3")
