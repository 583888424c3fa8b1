"""Importing this package registers `torch.ops.fp8lora.*`, which `docs/kernels.md` lists."""

from . import experts_op, fused, gemm, grouped, linear, quantize  # noqa: F401

__all__: list[str] = []
