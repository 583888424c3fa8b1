"""Mistral: one sliding window, if any, for every layer."""

from operator import attrgetter

from fp8lora.models.family import Attention, Family, Layer

FAMILY = Family("mistral", "Mistral", Layer(Attention(window=attrgetter("config.sliding_window"))))
