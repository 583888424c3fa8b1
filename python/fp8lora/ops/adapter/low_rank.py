"""An adapter's products: a wide matrix of activations or gradients, times a few ranks.

Unlike cuBLAS's, a token's result from `to_ranks` does not depend on the other tokens.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import aligned, cast, has_kernels, is_aligned, packed
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import SILU, Activation
from fp8lora.ops.gemm.dense import RANK_MULTIPLE
from fp8lora.ops.gemm.quantize import Quantization

_FEW_TOKENS = 256  # as in `csrc/launch.cuh`


def fits_kernel(x: Tensor, narrow: Tensor, width_multiple: int = 8, rank_multiple: int = 8) -> bool:
    """A subclass, or the compiler, is tracing: torch's own product serves those as well."""
    if type(x) is not Tensor or not x.is_cuda or torch.compiler.is_compiling():
        return False
    (tokens, width), ranks = x.shape, narrow.shape[-1]
    fits = tokens * width * ranks > 0 and width % width_multiple == 0 and ranks % rank_multiple == 0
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


def narrow_linear(
    x: Tensor, *weights: Tensor, addend: Tensor | None = None, in_fp32: bool = False
) -> Tensor:
    """`x @ weight.T` for one or two weights with few rows, such as a router's, side by side.

    The product is rounded before any `addend` is added. `in_fp32` leaves their sum unrounded.
    """
    outputs, dtype = sum(map(len, weights)), torch.float32 if in_fp32 else x.dtype
    fits = (fits_kernel(x, each.t(), rank_multiple=1) and is_aligned(each) for each in weights)
    if len(x) <= _FEW_TOKENS and all(fits):
        first, second = weights if len(weights) > 1 else (weights[0], None)
        out = x.new_empty(len(x), outputs, dtype=dtype)
        addend = None if addend is None else packed(addend)
        torch.ops._fp8lora.narrow_linear.default(aligned(x), first, second, addend, out)
        return out
    weight, padding = joined(weights), -outputs % RANK_MULTIPLE
    weight = F.pad(weight, (0, 0, 0, padding)) if padding else weight
    y = cast(to_ranks(x, weight.t())[:, :outputs], dtype)
    return y if addend is None else y + addend


def joined(weights: Sequence[Tensor]) -> Tensor:
    """Copying their few rows costs less than a second pass over many tokens."""
    return torch.cat(list(weights)) if len(weights) > 1 else weights[0]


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
