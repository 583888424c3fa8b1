"""`FP8Tensor`, a frozen FP8 weight that other code can treat as an ordinary tensor."""

from . import fsdp, matmul, movement, views  # noqa: F401  (register handlers)
from .core import FP8Tensor
from .quantization import quantize, resolve_block_size

__all__ = ["FP8Tensor", "quantize", "resolve_block_size"]
