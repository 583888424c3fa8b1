"""LoRA and GRPO fine-tuning over a frozen FP8 base."""

import importlib
from typing import TYPE_CHECKING, Any

from fp8lora import ops, rollout
from fp8lora.ops.backend import set_kernels
from fp8lora.tensor import FP8Tensor, quantize

if TYPE_CHECKING:
    from fp8lora.checkpoint import from_adapter, from_pretrained, save_merged
    from fp8lora.diagnostics.explanation import explain
    from fp8lora.float8 import FP8Config, apply_fp8_to_model, verify_fp8_conversion
    from fp8lora.nn import FP8Linear, FP8LoRALinear, get_peft_model, quantize_model

__version__ = "0.1.0"

__all__ = [
    "FP8Config",
    "FP8Linear",
    "FP8LoRALinear",
    "FP8Tensor",
    "apply_fp8_to_model",
    "explain",
    "from_adapter",
    "from_pretrained",
    "get_peft_model",
    "ops",
    "quantize",
    "quantize_model",
    "rollout",
    "save_merged",
    "set_kernels",
    "verify_fp8_conversion",
]

# Loaded on first use: they import transformers and PEFT, which `torch.ops` users can do without.
_LAZY = {
    "checkpoint": ("from_adapter", "from_pretrained", "save_merged"),
    "diagnostics.explanation": ("explain",),
    "float8": ("FP8Config", "apply_fp8_to_model", "verify_fp8_conversion"),
    "nn": ("FP8Linear", "FP8LoRALinear", "get_peft_model", "quantize_model"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module 'fp8lora' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
