"""The plain-PyTorch definition of the quantizers and GEMMs. All arithmetic is fp32."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.checks import FP8, scale_grid

FP8_MAX = 448.0
# An all-zero block gets this scale: it can be divided by, and its zeros stay zeros.
MIN_SCALE = torch.finfo(torch.float32).tiny

Encode = Callable[[Tensor], Tensor]  # rounds values within `FP8_MAX` to e4m3


def _to_blocks(matrix: Tensor, block_size: Sequence[int]) -> Tensor:
    """`[N, K]` as `[grid rows, bn, grid columns, bk]`, ragged blocks padded with zeros."""
    rows, columns = matrix.shape
    grid_rows, grid_columns = scale_grid(matrix.shape, block_size)
    bn, bk = min(block_size[0], rows), min(block_size[1], columns)
    padding = (0, grid_columns * bk - columns, 0, grid_rows * bn - rows)
    padded = F.pad(matrix, padding) if any(padding) else matrix
    return padded.reshape(grid_rows, bn, grid_columns, bk)


def _from_blocks(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    return blocks.flatten(2, 3).flatten(0, 1)[: shape[0], : shape[1]]


def _to_fp8(values: Tensor) -> Tensor:
    return values.to(FP8)


def quantize(
    matrix: Tensor,
    block_size: Sequence[int],
    amax_bound: float | None = None,
    encode: Encode = _to_fp8,
) -> tuple[Tensor, Tensor]:
    if matrix.numel() == 0:
        grid = scale_grid(matrix.shape, block_size)
        return encode(matrix), matrix.new_empty(grid, dtype=torch.float32)
    blocks = _to_blocks(matrix.float(), block_size)
    amax = blocks.abs().amax(dim=(1, 3))
    if amax_bound is not None:
        amax = torch.where(amax.isfinite(), amax.clamp(max=amax_bound), amax)
    # On CUDA, dividing by a Python number multiplies by its reciprocal, which rounds differently.
    scale = (amax / torch.full_like(amax, FP8_MAX)).clamp(min=MIN_SCALE)
    scaled = (blocks / scale[:, None, :, None]).clamp(-FP8_MAX, FP8_MAX)
    return encode(_from_blocks(scaled, matrix.shape)).contiguous(), scale.contiguous()


def _to_float(qdata: Tensor) -> Tensor:
    """FP8, or its bytes as int8, by bit moves where needed: a CPU's cast is a scalar loop."""
    if qdata.dtype == FP8 and qdata.device.type != "cpu":
        return qdata.float()
    # Shifted into an fp16's fields, an e4m3 value is 2^-8 times itself, subnormals included.
    bits = qdata.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


def dequantize(
    qdata: Tensor, scale: Tensor, block_size: Sequence[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """`qdata * scale`. A quantizer marks a block that is not finite in its scale."""
    blocks = _to_blocks(_to_float(qdata), block_size).mul_(scale[:, None, :, None])
    return _from_blocks(blocks, qdata.shape).to(dtype).contiguous()


def row_scales(scale: Tensor, block_size: Sequence[int], rows: int) -> Tensor:
    """One scale for each row of a weight whose blocks span all its columns."""
    return scale.expand(-1, min(block_size[0], rows)).flatten()[:rows]


def quantize_activations(
    x: Tensor,
    group: int,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
    encode: Encode = _to_fp8,
) -> tuple[Tensor, Tensor]:
    if column_scale is not None:
        x = (x.float() * column_scale).to(torch.bfloat16)
    return quantize(x, (1, group), amax_bound, encode)


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor | None, up: Tensor | None
) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        y = F.linear(x, weight, None if bias is None else bias.float())
        return y if low is None or up is None else y.addmm_(low.float(), up.float().t())


def gemm(
    x: Tensor,
    x_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None = None,
    low: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    x = x.float() if x_scale is None else dequantize(x, x_scale, (1, block_size[1]))
    return _product(x, dequantize(qdata, scale, block_size), bias, low, up)


def gemm_backward(
    dy: Tensor,
    dy_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    low: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    is_folded = dy_scale is not None and scale.shape[1] == 1  # dy holds the weight's row scales
    weight = _to_float(qdata) if is_folded else dequantize(qdata, scale, block_size)
    dy = dy.float() if dy_scale is None else _to_float(dy) * dy_scale
    return _product(dy, weight.t(), None, low, up)
