"""The weight and activation quantizers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fp8lora.ops import general
from fp8lora.ops.backend import packed, use_kernel
from fp8lora.ops.checks import FLOATS, FP8, ceil_div, check_tensor, scale_grid
from fp8lora.ops.gemm import reference
from fp8lora.ops.registry import op

KERNEL_GROUP = 128
# A row waits in shared memory until its largest value is known.
MAX_ROW_BYTES = 224 * 1024


class Operand(NamedTuple):
    """Activations or a gradient `[tokens, width]`, with an FP8 copy if its GEMM asked for one."""

    value: Tensor
    q: Tensor | None = None
    scale: Tensor | None = None

    def for_gemm(self) -> tuple[Tensor, Tensor | None]:
        return (self.value, None) if self.q is None else (self.q, self.scale)

    def as_results(self) -> tuple[Tensor, Tensor, Tensor]:
        """As an op returns it: an absent copy is empty."""
        value, q, scale = self
        if q is None or scale is None:
            q = value.new_empty((value.shape[0], 0), dtype=FP8)
            scale = allocate_scales(value, 0)
        return value, q, scale


def allocate_scales(x: Tensor, groups: int) -> Tensor:
    """They are stored group by group, since a GEMM stage reads one group of many tokens."""
    tokens = x.shape[0]
    return x.new_empty_strided((tokens, groups), (1, tokens), dtype=torch.float32)


class Quantization(NamedTuple):
    """How the next GEMM wants its activations: the last arguments of every quantizing op."""

    group: int = 0  # columns that share a scale; 0 asks for no FP8 copy
    column_scale: Tensor | None = None
    amax_bound: float | None = None

    def check(self, width: int, device: torch.device) -> Self:
        if self.group < 0:
            raise ValueError(f"group must not be negative, got {self.group}")
        if self.amax_bound is not None and not self.amax_bound > 0:
            raise ValueError(f"amax_bound must be positive, got {self.amax_bound}")
        if self.column_scale is not None:
            check_tensor("column_scale", self.column_scale, (torch.float32,), (width,), device)
        return self

    def allocate(self, value: Tensor, q: Tensor | None = None) -> Operand:
        """`value`, and room for its copy, which may be `q`."""
        if not self.group:
            return Operand(value)
        tokens, width = value.shape
        q = value.new_empty(tokens, width, dtype=FP8) if q is None else q
        return Operand(value, q, allocate_scales(value, ceil_div(width, self.group)))

    def apply(self, x: Tensor) -> Operand:
        operand = self.allocate(x)
        if operand.q is None or operand.scale is None:
            return operand
        tuned = self.has_kernel(x.shape[1], x.dtype)
        if use_kernel(x.device, tuned, "quantizing rows of this width or group"):
            torch.ops._fp8lora.quantize_rows.default(packed(x), *self.launch_arguments(operand))
        else:
            general.quantize(operand.q, operand.scale, x, *self)
        return operand

    def write(self, operand: Operand, function: Callable[..., Tensor], *arguments: Any) -> None:
        """Fills `operand` with `function(*arguments)`, with no kernel of ours."""
        value, q, scale = operand
        if q is None or scale is None:
            general.write(value, function, *arguments)
        else:
            general.write_quantized(q, scale, value, self, function, *arguments)

    def has_kernel(self, width: int, dtype: torch.dtype = torch.bfloat16) -> bool:
        row_bytes = width * (2 if dtype == torch.bfloat16 else 4)
        fits = width % 8 == 0 and 0 < row_bytes <= MAX_ROW_BYTES
        return fits and (self.group in (0, KERNEL_GROUP) or self.group >= width)

    def launch_arguments(self, operand: Operand) -> tuple:
        column_scale = None if self.column_scale is None else packed(self.column_scale)
        return operand.q, operand.scale, column_scale, self.amax_bound or torch.inf


@op
def quantize_activations(
    x: Tensor, group: int, column_scale: Tensor | None = None, amax_bound: float | None = None
) -> tuple[Tensor, Tensor]:
    """`x [M, K]` as FP8, with a scale for each token and `group` columns.

    `column_scale [K]` is multiplied in first. Values past `amax_bound` saturate.
    """
    check_tensor("x", x, FLOATS, (None, None))
    if group < 1:
        raise ValueError(f"group must be positive, got {group}")
    quantization = Quantization(group, column_scale, amax_bound).check(x.shape[1], x.device)
    return quantization.apply(x).as_results()[1:]


@op
def quantize(weight: Tensor, block_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`weight [N, K]` as FP8, with a scale for each block: `(1, K)` is row, `(N, K)` tensor."""
    check_tensor("weight", weight, FLOATS, (None, None))
    qdata = weight.new_empty(weight.shape, dtype=FP8)
    scale = weight.new_empty(scale_grid(weight.shape, block_size), dtype=torch.float32)
    if weight.is_meta:
        return qdata, scale
    columns = weight.shape[1]
    bn, bk = min(block_size[0], weight.shape[0]), min(block_size[1], columns)
    tuned = weight.numel() > 0 and columns % 8 == 0 and bk % 8 == 0
    case = "quantizing blocks whose width is no multiple of 8"
    if weight.is_cpu or not use_kernel(weight.device, tuned, case):  # An export is there by design.
        return reference.quantize(weight, block_size)
    if (bn, bk) == (1, columns) and Quantization().has_kernel(columns, weight.dtype):
        torch.ops._fp8lora.quantize_rows.default(packed(weight), qdata, scale, None, torch.inf)
    else:
        torch.ops._fp8lora.quantize_blocks.default(packed(weight), qdata, scale, bn, bk)
    return qdata, scale
