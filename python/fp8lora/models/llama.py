"""Llama, and the models that reuse its class, such as SmolLM2."""

from fp8lora.models.family import Family, Layer

FAMILY = Family("llama", "Llama", Layer())
