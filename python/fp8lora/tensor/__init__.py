"""`FP8Tensor`, a frozen FP8 weight that other code can treat as an ordinary tensor."""

from . import fsdp, matmul, movement, views  # noqa: F401  (register handlers)
from .core import FP8Tensor
from .quantization import quantize, resolve_block_size
from .stack import FP8Stack, quantize_stack

__all__ = ["FP8Stack", "FP8Tensor", "quantize", "quantize_stack", "resolve_block_size"]
