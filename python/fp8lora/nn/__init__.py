"""Layers over frozen FP8 weights, and the conversions that put them into a model."""

from fp8lora.nn.convert import get_peft_model, quantize_model
from fp8lora.nn.linear import FP8Linear, FP8LoRALinear

__all__ = ["FP8Linear", "FP8LoRALinear", "get_peft_model", "quantize_model"]
