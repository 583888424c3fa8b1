"""The forward and backward GEMMs over one stored FP8 weight."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import (
    aligned,
    cast,
    is_aligned,
    is_portable,
    multiprocessors,
    packed,
    use_kernel,
)
from fp8lora.ops.checks import FLOATS, FP8, check_pair, check_row_major, check_tensor, check_weight
from fp8lora.ops.gemm import portable_gemm, reference
from fp8lora.ops.gemm.tiles import Tile, choose_tile
from fp8lora.ops.registry import op

RANK_MULTIPLE = 8  # TMA's row pitch is a multiple of 16 bytes


def check_operands(
    name: str,
    x: Tensor,
    x_scale: Tensor | None,
    groups: int,
    weight: Tensor,
    low: Tensor | None,
    up: Tensor | None,
    out_dtype: torch.dtype | None,
) -> torch.dtype:
    """Checks `x @ weight.T + low @ up.T`, and returns its dtype."""
    features, depth = weight.shape
    if x.dtype == FP8 and x_scale is None:
        raise ValueError(f"{name}_scale is needed, since {name} is FP8")
    check_tensor(name, x, FLOATS if x_scale is None else (FP8,), (None, depth), weight.device)
    check_row_major(name, x)
    if x_scale is not None:
        check_tensor(f"{name}_scale", x_scale, (torch.float32,), (x.shape[0], groups), x.device)
    check_pair("low", low, "up", up)
    if low is not None and up is not None:
        check_tensor("low", low, FLOATS, (x.shape[0], None), x.device)
        check_tensor("up", up, FLOATS, (features, low.shape[1]), x.device)
    if out_dtype is None:
        return x.dtype if x_scale is None else torch.bfloat16
    if out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be one of {FLOATS}, got {out_dtype}")
    return out_dtype


def fits_kernel(qdata: Tensor, block_size: Sequence[int], fp8_input: bool, backward: bool) -> bool:
    """Whether a kernel would take this weight's GEMM on Hopper, wherever the weight is now."""
    (n, k), (bn, bk) = qdata.shape[-2:], block_size
    if bk >= k:
        blocks_fit = True
    elif not fp8_input:
        blocks_fit = bk % 128 == 0
    elif backward:
        blocks_fit = bk % 128 == 0 and (bn % 128 == 0 or bn >= n)
    else:
        blocks_fit = bk == 128 and (bn % 128 == 0 or bn >= n)
    return blocks_fit and n * k > 0 and n % 16 == 0 and k % 16 == 0 and is_aligned(qdata)


def has_kernel(qdata: Tensor, block_size: Sequence[int], fp8_input: bool, backward: bool) -> bool:
    """Whether it runs on a kernel here; says so once if not."""
    if fits_kernel(qdata, block_size, fp8_input, backward):
        return use_kernel(qdata.device, True, "")
    (n, k), (bn, bk) = qdata.shape[-2:], block_size
    return use_kernel(qdata.device, False, f"a {n} x {k} weight in blocks of {bn} x {bk}")


def adapter_operand(matrix: Tensor | None) -> Tensor | None:
    if matrix is None or (rank := matrix.shape[-1]) == 0:
        return None
    padding = -rank % RANK_MULTIPLE
    return aligned(cast(F.pad(matrix, (0, padding)) if padding else matrix, torch.bfloat16))


def launch(
    x: Tensor,
    x_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None = None,
    low: Tensor | None = None,
    up: Tensor | None = None,
    *,
    backward: bool = False,
    signal: Tensor | None = None,
    onto: Tensor | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """Runs the kernel on checked arguments, and returns bf16."""
    tokens, (n, k) = x.shape[0], qdata.shape
    features = k if backward else n
    out = x.new_empty(tokens, features, dtype=torch.bfloat16) if onto is None else onto
    is_fp8 = x_scale is not None
    if tokens > 0:
        mode = is_fp8, scale.shape[1] == 1, backward
        torch.ops._fp8lora.gemm.default(
            out,
            onto is not None,
            aligned(x if is_fp8 else cast(x, torch.bfloat16)),
            x_scale,
            qdata,
            scale,
            min(block_size[0], n),
            min(block_size[1], k),
            backward,
            None if bias is None else packed(bias.bfloat16()),
            adapter_operand(low),
            adapter_operand(up),
            signal,
            *(tile or choose_tile(tokens, features, *mode, multiprocessors(x.device))),
        )
    return out


def multiply(
    x: Tensor,
    x_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None = None,
    low: Tensor | None = None,
    up: Tensor | None = None,
    backward: bool = False,
    signal: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    """Either GEMM, on checked arguments: in bf16, or in fp32 from the reference.

    With `onto`, the result is rounded to its dtype and added to it in place.
    """
    operands = (x, x_scale, qdata, scale, block_size)
    if has_kernel(qdata, block_size, x_scale is not None, backward):
        return launch(*operands, bias, low, up, backward=backward, signal=signal, onto=onto)
    source = portable_gemm if is_portable(x.device) else reference
    if backward:
        y = source.gemm_backward(*operands, low, up)
    else:
        y = source.gemm(*operands, bias, low, up)
    return y if onto is None else onto.add_(cast(y, onto.dtype))


@op
def gemm(
    x: Tensor,
    x_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None = None,
    low: Tensor | None = None,
    up: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x [M, K] @ W.T + bias + low [M, R] @ up [N, R].T`. With no `x_scale`, it is weight-only."""
    check_weight(qdata, scale, block_size)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (qdata.shape[0],), qdata.device)
    dtype = check_operands("x", x, x_scale, scale.shape[1], qdata, low, up, out_dtype)
    if x.is_meta:
        return x.new_empty(x.shape[0], qdata.shape[0], dtype=dtype)
    return multiply(x, x_scale, qdata, scale, block_size, bias, low, up).to(dtype)


@op
def gemm_backward(
    dy: Tensor,
    dy_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    low: Tensor | None = None,
    up: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`dy [M, N] @ W + low [M, R] @ up [K, R].T`, reading `W` as it is stored.

    An FP8 `dy` must be quantized as `projection.backward_quantization` says.
    """
    check_weight(qdata, scale, block_size)
    dtype = check_operands("dy", dy, dy_scale, 1, qdata.t(), low, up, out_dtype)
    if dy.is_meta:
        return dy.new_empty(dy.shape[0], qdata.shape[1], dtype=dtype)
    return multiply(dy, dy_scale, qdata, scale, block_size, None, low, up, backward=True).to(dtype)
