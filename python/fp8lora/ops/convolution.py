"""A delta net's short causal convolution and its SiLU, over the segments of one row.

`weight` is `[channels, taps]`. The channels are the first columns of `x [tokens, width]`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import packed
from .ordered import take_rows
from .quantize import Operand, Quantization
from .segments import Segments
from .stages import use_row_kernel

KERNEL_TAPS = 4


def reference(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    """Differentiable."""
    channels, taps = weight.shape
    zeros_then_tokens = F.pad(x[:, :channels], (0, 0, 1, 0))
    sums = x.new_zeros(len(x), channels, dtype=torch.float32)
    for sources, factors in zip(segments.taps(taps).sources.T, weight.float().T, strict=True):
        sums = sums + take_rows(zeros_then_tokens, sources.long() + 1) * factors
    return F.silu(sums).to(x.dtype)


def convolve(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    if not _use_kernel(x, weight, Quantization()):
        return reference(x, weight, segments)
    y = x.new_empty(len(x), len(weight))
    sources = segments.taps(KERNEL_TAPS).sources
    torch.ops._fp8lora.convolve.default(packed(x), packed(weight), sources, None, y)
    return y


def convolve_backward(
    dy: Tensor,
    d_rest: Tensor,
    x: Tensor,
    weight: Tensor,
    segments: Segments,
    quantization: Quantization,
) -> Operand:
    """The gradient of all of `x`, given `d_rest` for the columns after the channels."""
    if not _use_kernel(x, weight, quantization):
        with torch.enable_grad():
            channels = x[:, : len(weight)].detach().float().requires_grad_()
            (found,) = torch.autograd.grad(
                reference(channels, weight, segments), channels, dy.float()
            )
        return quantization.apply(torch.cat([found.to(x.dtype), d_rest], dim=1))
    sources, *inverted = segments.taps(KERNEL_TAPS)
    inputs, d_sums = (packed(x), packed(weight), sources), dy.new_empty(*dy.shape)
    torch.ops._fp8lora.convolve.default(*inputs, packed(dy), d_sums)
    dx = quantization.allocate(x.new_empty(*x.shape))
    outputs = dx.value, *quantization.launch_arguments(dx)
    launch = torch.ops._fp8lora.convolve_backward.default
    launch(*inputs, *inverted, d_sums, packed(d_rest), *outputs)
    return dx


def _use_kernel(x: Tensor, weight: Tensor, quantization: Quantization) -> bool:
    return use_row_kernel(x, quantization, weight.shape[1] == KERNEL_TAPS and len(weight) % 8 == 0)
