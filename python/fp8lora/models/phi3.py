"""Phi-3 and Phi-4. The fused layer lacks their joined projections and partial rotary."""

from .family import Family

FAMILY = Family("phi3")
