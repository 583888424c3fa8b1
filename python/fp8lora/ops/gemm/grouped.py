"""The two GEMMs over a stack of experts' weights, for rows that are sorted by expert.

`ends [E]` holds one past each expert's last row. The kernel reads it on the device. Without the
kernel it is brought to the host, and each expert gets a GEMM of its own: that defines the result.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8lora.ops.backend import aligned, cast, say_once
from fp8lora.ops.checks import check_stack, check_tensor
from fp8lora.ops.gemm import dense
from fp8lora.ops.gemm.tiles import Tile, choose_grouped_tile
from fp8lora.ops.projection import Stored
from fp8lora.ops.registry import op

LowAndUp = tuple[Tensor, Tensor]  # an adapter's `low [M, R]` and `up [E, features, R]`


def spans(ends: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those rows. It waits for the device."""
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] != rows:
        raise ValueError(f"ends must rise from 0 to the {rows} rows, got {bounds[1:]}")
    own = map(slice, bounds, bounds[1:])
    return ((expert, span) for expert, span in enumerate(own) if span.start < span.stop)


def by_expert(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Stored,
    ends: Tensor,
    adapter: LowAndUp | None,
    backward: bool,
    dtype: torch.dtype,
) -> Tensor:
    qdata, scale, block_size = stack
    out = x.new_empty(len(x), qdata.shape[2 if backward else 1], dtype=dtype)
    for expert, rows in spans(ends, len(x)):
        own_scale = None if x_scale is None else x_scale[rows]
        low, up = (adapter[0][rows], adapter[1][expert]) if adapter else (None, None)
        weight = qdata[expert], scale[expert], block_size
        out[rows] = dense.multiply(x[rows], own_scale, *weight, None, low, up, backward)
    return out


def launch(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Stored,
    ends: Tensor,
    adapter: LowAndUp | None,
    backward: bool,
    tile: Tile | None = None,
) -> Tensor:
    """Runs the kernel on checked arguments, and returns bf16."""
    qdata, scale, (bn, bk) = stack
    rows, (count, n, k) = x.shape[0], qdata.shape
    out = x.new_empty(rows, k if backward else n, dtype=torch.bfloat16)
    low, up = map(dense.adapter_operand, adapter) if adapter else (None, None)
    if rows > 0:
        torch.ops._fp8lora.grouped_gemm.default(
            out,
            aligned(cast(x, torch.bfloat16) if x_scale is None else x),
            x_scale,
            qdata,
            scale,
            min(bn, n),
            min(bk, k),
            backward,
            ends.contiguous(),
            low,
            up,
            *(tile or choose_grouped_tile(rows, count, out.shape[1], backward))[:2],
        )
    return out


def has_kernel(stack: Stored, fp8_input: bool, backward: bool) -> bool:
    qdata, _, block_size = stack
    if dense.has_kernel(qdata, block_size, fp8_input, backward):
        return True
    if qdata.is_cuda:
        say_once("these experts are multiplied one by one, which is slower than in a grouped GEMM.")
    return False


def multiply(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Stored,
    ends: Tensor,
    adapter: LowAndUp | None,
    backward: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Either GEMM, on checked arguments."""
    if has_kernel(stack, x_scale is not None, backward):
        return cast(launch(x, x_scale, stack, ends, adapter, backward), dtype)
    return by_expert(x, x_scale, stack, ends, adapter, backward, dtype)


def _checked_multiply(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Stored,
    ends: Tensor,
    low: Tensor | None,
    up: Tensor | None,
    out_dtype: torch.dtype | None,
    backward: bool,
) -> Tensor:
    check_stack(*stack)
    qdata, scale, _ = stack
    adapter = None if low is None or up is None else (low, up)
    check_tensor("ends", ends, (torch.int32,), (qdata.shape[0],), qdata.device)
    if up is not None:
        check_tensor("up", up, (up.dtype,), (qdata.shape[0], None, None))
        up = up[0]
    name, groups, first = ("dy", 1, qdata[0].t()) if backward else ("x", scale.shape[2], qdata[0])
    dtype = dense.check_operands(name, x, x_scale, groups, first, low, up, out_dtype)
    if x.is_meta:
        return x.new_empty(x.shape[0], first.shape[0], dtype=dtype)
    return multiply(x, x_scale, stack, ends, adapter, backward, dtype)


@op
def grouped_gemm(
    x: Tensor,
    x_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    ends: Tensor,
    low: Tensor | None = None,
    up: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm`, where each expert's rows take its own `qdata [E, N, K]` and `up [E, N, R]`."""
    stack = Stored(qdata, scale, block_size)
    return _checked_multiply(x, x_scale, stack, ends, low, up, out_dtype, backward=False)


@op
def grouped_gemm_backward(
    dy: Tensor,
    dy_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    ends: Tensor,
    low: Tensor | None = None,
    up: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm_backward`, where each expert's rows take its own `qdata` and `up [E, K, R]`."""
    stack = Stored(qdata, scale, block_size)
    return _checked_multiply(dy, dy_scale, stack, ends, low, up, out_dtype, backward=True)
