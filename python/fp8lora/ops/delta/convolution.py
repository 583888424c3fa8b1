"""A delta net's short causal convolution and its SiLU, over the segments of one row.

`weight` is `[channels, taps]`. The channels are the first columns of `x [tokens, width]`. Results
and their gradients come in pieces of some `widths`, each contiguous, as the delta rule wants them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import packed
from fp8lora.ops.elementwise.stages import use_row_kernel
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.ordered import take_rows

KERNEL_TAPS = 4


def reference(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    """Differentiable."""
    channels, taps = weight.shape
    zeros_then_tokens = F.pad(x[:, :channels], (0, 0, 1, 0))
    sums = x.new_zeros(len(x), channels, dtype=torch.float32)
    for sources, factors in zip(segments.taps(taps).sources.T, weight.float().T, strict=True):
        sums = sums + take_rows(zeros_then_tokens, sources.long() + 1) * factors
    return F.silu(sums).to(x.dtype)


def convolve(
    x: Tensor, weight: Tensor, segments: Segments, widths: Sequence[int]
) -> Sequence[Tensor]:
    if not has_kernel(x, weight, widths):
        return [piece.contiguous() for piece in reference(x, weight, segments).split(widths, 1)]
    ys = [x.new_empty(len(x), width) for width in widths]
    _launch(packed(x), packed(weight), segments, [None] * len(ys), ys)
    return ys


def convolve_backward(
    dys: Sequence[Tensor],
    d_rest: Tensor,
    x: Tensor,
    weight: Tensor,
    segments: Segments,
    quantization: Quantization,
) -> Operand:
    """The gradient of all of `x`, given `d_rest` for the columns after the channels. Each of `dys`
    may be the terms of a sum, `[tokens, terms, width]`."""
    widths = [dy.shape[-1] for dy in dys]
    dys = [dy.reshape(len(dy), -1, dy.shape[-1]) for dy in dys]
    if not has_kernel(x, weight, widths, quantization):
        with torch.enable_grad():
            channels = x[:, : len(weight)].detach().float().requires_grad_()
            dy = torch.cat([terms.sum(1) for terms in dys], 1).float()
            (found,) = torch.autograd.grad(reference(channels, weight, segments), channels, dy)
        return quantization.apply(torch.cat([found.to(x.dtype), d_rest], dim=1))
    x, weight, d_sums = packed(x), packed(weight), x.new_empty(len(x), len(weight))
    _launch(x, weight, segments, [packed(dy) for dy in dys], d_sums.split(widths, 1))
    dx = quantization.allocate(x.new_empty(*x.shape))
    outputs = dx.value, *quantization.launch_arguments(dx)
    launch = torch.ops._fp8lora.convolve_backward.default
    launch(x, weight, *segments.taps(KERNEL_TAPS), d_sums, packed(d_rest), *outputs)
    return dx


def with_gradient(
    x: Tensor, weight: Tensor, segments: Segments, widths: Sequence[int]
) -> Sequence[Tensor]:
    """`convolve` under autograd. After the pieces come the other columns of `x`."""
    if weight.requires_grad or weight.dtype != x.dtype:
        return *reference(x, weight, segments).split(widths, 1), x[:, len(weight) :]
    return _Function.apply(x, weight, segments, widths)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, segments: Segments, widths: Any) -> tuple:
        ctx.segments = segments
        ctx.save_for_backward(x, weight)
        return *convolve(x, weight, segments, widths), x[:, len(weight) :]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (*dys, d_rest) = ctx.saved_tensors, gradients
        dx = convolve_backward(dys, d_rest, x, weight, ctx.segments, Quantization())
        return dx.value, None, None, None


def _launch(
    x: Tensor,
    weight: Tensor,
    segments: Segments,
    dys: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
) -> None:
    sources, first = segments.taps(KERNEL_TAPS).sources, 0
    for dy, out in zip(dys, outputs, strict=True):
        own = slice(first, first := first + out.shape[1])
        torch.ops._fp8lora.convolve.default(x[:, own], weight[own], sources, dy, out)


def has_kernel(
    x: Tensor, weight: Tensor, widths: Sequence[int], quantization: Quantization | None = None
) -> bool:
    is_tuned = weight.shape[1] == KERNEL_TAPS and not any(width % 8 for width in widths)
    return use_row_kernel(x, quantization or Quantization(), is_tuned)
