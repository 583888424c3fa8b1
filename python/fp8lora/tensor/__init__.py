"""`FP8Tensor`, a frozen FP8 weight that other code can treat as an ordinary tensor."""

from fp8lora.tensor import fsdp, matmul, movement, views  # noqa: F401  (register handlers)
from fp8lora.tensor.core import FP8Tensor
from fp8lora.tensor.quantization import quantize, resolve_block_size
from fp8lora.tensor.stack import FP8Stack, quantize_stack

__all__ = ["FP8Stack", "FP8Tensor", "quantize", "quantize_stack", "resolve_block_size"]
