"""The weight and activation quantizers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .backend import packed, use_kernel
from .checks import FLOATS, FP8, ceil_div, check_tensor, scale_grid
from .registry import op

KERNEL_GROUP = 128
# A row waits in shared memory until its largest value is known.
MAX_ROW_BYTES = 224 * 1024


class Quantization(NamedTuple):
    """How the next GEMM wants its activations: the last arguments of every quantizing op."""

    group: int = 0  # columns that share a scale; 0 asks for no FP8 copy
    column_scale: Tensor | None = None
    amax_bound: float | None = None

    def allocate(
        self, like: Tensor, tokens: int, width: int, q: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Scales are stored group by group, since a GEMM stage reads one group of many tokens."""
        if self.group < 0:
            raise ValueError(f"group must not be negative, got {self.group}")
        if self.amax_bound is not None and not self.amax_bound > 0:
            raise ValueError(f"amax_bound must be positive, got {self.amax_bound}")
        if self.column_scale is not None:
            check_tensor("column_scale", self.column_scale, (torch.float32,), (width,), like.device)
        groups = ceil_div(width, self.group) if self.group else 0
        if q is None:
            q = like.new_empty((tokens, width if self.group else 0), dtype=FP8)
        return q, like.new_empty_strided((tokens, groups), (1, tokens), dtype=torch.float32)

    def fill(self, x: Tensor, q: Tensor, scale: Tensor) -> None:
        """Quantizes `x` into `q` and `scale` with the reference."""
        if self.group:
            reference_q, reference_scale = reference.quantize_activations(x, *self)
            q.copy_(reference_q)
            scale.copy_(reference_scale)

    def has_kernel(self, width: int, dtype: torch.dtype = torch.bfloat16) -> bool:
        row_bytes = width * (2 if dtype == torch.bfloat16 else 4)
        fits = width % 8 == 0 and 0 < row_bytes <= MAX_ROW_BYTES
        return fits and (self.group in (0, KERNEL_GROUP) or self.group >= width)

    def launch_arguments(self, q: Tensor, scale: Tensor) -> tuple:
        column_scale = None if self.column_scale is None else packed(self.column_scale)
        return q, scale, column_scale, self.amax_bound or torch.inf


def _quantize_activations_outputs(
    x: Tensor, group: int, column_scale: Tensor | None = None, amax_bound: float | None = None
) -> tuple[Tensor, Tensor]:
    check_tensor("x", x, FLOATS, (None, None))
    if group < 1:
        raise ValueError(f"group must be positive, got {group}")
    return Quantization(group, column_scale, amax_bound).allocate(x, *x.shape)


@op(fake=_quantize_activations_outputs)
def quantize_activations(
    x: Tensor, group: int, column_scale: Tensor | None = None, amax_bound: float | None = None
) -> tuple[Tensor, Tensor]:
    """`x [M, K]` as FP8, with a scale for each token and `group` columns.

    `column_scale [K]` is multiplied in first. Values past `amax_bound` saturate.
    """
    q, scale = _quantize_activations_outputs(x, group, column_scale, amax_bound)
    quantization = Quantization(group, column_scale, amax_bound)
    tuned = quantization.has_kernel(x.shape[1], x.dtype)
    if use_kernel(x.device, tuned, "quantizing rows of this width or group"):
        torch.ops._fp8lora.quantize_rows(packed(x), *quantization.launch_arguments(q, scale))
    else:
        quantization.fill(x, q, scale)
    return q, scale


def _quantize_outputs(weight: Tensor, block_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    check_tensor("weight", weight, FLOATS, (None, None))
    grid = scale_grid(weight.shape, block_size)
    return weight.new_empty(weight.shape, dtype=FP8), weight.new_empty(grid, dtype=torch.float32)


@op(fake=_quantize_outputs)
def quantize(weight: Tensor, block_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`weight [N, K]` as FP8, with a scale for each block: `(1, K)` is row, `(N, K)` tensor."""
    qdata, scale = _quantize_outputs(weight, block_size)
    columns = weight.shape[1]
    bn, bk = min(block_size[0], weight.shape[0]), min(block_size[1], columns)
    tuned = weight.numel() > 0 and columns % 8 == 0 and bk % 8 == 0
    if not use_kernel(weight.device, tuned, "quantizing blocks whose width is no multiple of 8"):
        return reference.quantize(weight, block_size)
    if (bn, bk) == (1, columns) and Quantization().has_kernel(columns, weight.dtype):
        torch.ops._fp8lora.quantize_rows(packed(weight), qdata, scale, None, torch.inf)
    else:
        torch.ops._fp8lora.quantize_blocks(packed(weight), qdata, scale, bn, bk)
    return qdata, scale
