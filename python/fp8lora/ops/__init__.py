"""Importing this package registers `torch.ops.fp8lora.*`, which `docs/kernels.md` lists."""

from fp8lora.ops import gradients, linear  # noqa: F401
from fp8lora.ops.elementwise import fused  # noqa: F401
from fp8lora.ops.experts import op  # noqa: F401
from fp8lora.ops.gemm import dense, grouped, quantize  # noqa: F401

gradients.register_gradients()

__all__: list[str] = []
