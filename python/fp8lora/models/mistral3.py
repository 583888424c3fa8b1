"""Ministral 3 and Mistral Small 3, with their vision tower."""

from .family import Family

FAMILY = Family("mistral3")
