"""An adapter's products: a wide matrix of activations or gradients, times a few ranks.

Unlike cuBLAS's, a token's result from `to_ranks` does not depend on the other tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import aligned, has_kernels, is_aligned
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import SILU, Activation
from fp8lora.ops.gemm.dense import RANK_MULTIPLE
from fp8lora.ops.gemm.quantize import Quantization

_FEW_TOKENS = 256  # as in `csrc/launch.cuh`


def fits_kernel(x: Tensor, narrow: Tensor, width_multiple: int = 8) -> bool:
    """A subclass, or the compiler, is tracing: torch's own product serves those as well."""
    if type(x) is not Tensor or not x.is_cuda or torch.compiler.is_compiling():
        return False
    (tokens, width), ranks = x.shape, narrow.shape[-1]
    fits = tokens * width * ranks > 0 and width % width_multiple == 0 and ranks % 8 == 0
    return fits and x.dtype == narrow.dtype == torch.bfloat16 and has_kernels(x.device)


def to_ranks(x: Tensor, factor: Tensor, signal: Tensor | None = None) -> Tensor:
    """`x [tokens, features] @ factor [features, ranks]`. It raises `signal` as it begins."""
    if not fits_kernel(x, factor):
        if signal is not None:
            signal.fill_(1)
        return x.mm(factor)
    out = x.new_empty(x.shape[0], factor.shape[1])
    torch.ops._fp8lora.to_ranks.default(aligned(x), aligned(factor), signal, out)
    return out


def narrow_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a `weight` with few rows, such as a router's."""
    if padding := -weight.shape[0] % RANK_MULTIPLE:
        return narrow_linear(x, F.pad(weight, (0, 0, 0, padding)))[:, :-padding]
    if not (fits_kernel(x, weight.t()) and x.shape[0] <= _FEW_TOKENS and is_aligned(weight)):
        return to_ranks(x, weight.t())
    out = x.new_empty(x.shape[0], weight.shape[0])
    torch.ops._fp8lora.narrow_linear.default(aligned(x), weight, out)
    return out


def over_tokens(x: Tensor, low: Tensor, gated_by: Activation | None = None) -> Tensor:
    """`x.T @ low [tokens, ranks]`. With `gated_by`, `x` is a gate and an up, and their product
    takes its place."""
    is_gated = gated_by is not None
    if not fits_kernel(x, low, 16 if is_gated else 8):
        return (stages.swiglu(x, Quantization(), gated_by).value if gated_by else x).t().mm(low)
    out = x.new_empty(x.shape[1] // 2 if is_gated else x.shape[1], low.shape[1])
    torch.ops._fp8lora.over_tokens.default(
        aligned(x), aligned(low), is_gated, *(gated_by or SILU), out
    )
    return out
