"""The two GEMMs on torch's own matmuls. They take the reference's arguments, and return bf16.

An FP8 product with row scales is one `torch._scaled_mm`. Any other dequantizes to bf16 first.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import cast, packed, say_once, without_autocast
from fp8lora.ops.checks import FP8
from fp8lora.ops.gemm.reference import row_scales
from fp8lora.ops.general import dequantized, write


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
    bias = None if bias is None else packed(cast(bias, torch.bfloat16))
    if x_scale is not None and _multiplies_in_fp8(x, qdata, scale):
        y = _scaled_product(x, x_scale, qdata, row_scales(scale, block_size, len(qdata)), bias)
    else:
        x = _to_bf16(x, x_scale, block_size[1])
        with without_autocast(x.device):
            y = F.linear(x, dequantized(qdata, scale, block_size), bias)
    return _add_adapter(y, low, up)


def gemm_backward(
    dy: Tensor,
    dy_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    low: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    if dy_scale is not None and _multiplies_in_fp8(dy, qdata, scale):
        # FP8 tensor cores want the reduction contiguous. The copy lives for this call only.
        n, k = qdata.shape
        transposed = qdata.new_empty(k, n, dtype=torch.int8)
        write(transposed, torch.t, qdata.view(torch.int8))
        dx = _scaled_product(dy, dy_scale, transposed.view(FP8), scale.new_ones(k))
    else:
        if dy_scale is not None and scale.shape[1] == 1:  # dy holds the weight's row scales
            scale = torch.ones_like(scale)
        with without_autocast(dy.device):
            dx = _to_bf16(dy, dy_scale, len(qdata)) @ dequantized(qdata, scale, block_size)
    return _add_adapter(dx, low, up)


@functools.cache
def has_fp8_matmul(device: torch.device) -> bool:
    """That takes SM89 or later, and some builds of torch lack it even there: so try one."""
    x, scales = torch.zeros(16, 16, dtype=FP8, device=device), torch.ones(16, device=device)
    try:
        _scaled_product(x, scales[:, None], x, scales)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        say_once(f"torch has no row-scaled FP8 matmul on {device}, so it is done in bf16: {cause}")
        return False
    return True


def _multiplies_in_fp8(x: Tensor, qdata: Tensor, scale: Tensor) -> bool:
    if qdata.numel() == 0 or len(x) == 0 or not has_fp8_matmul(x.device):
        return False
    n, k = qdata.shape
    if scale.shape[1] > 1:
        say_once("the portable path multiplies block-scaled weights in bf16. Row scaling is FP8.")
        return False
    if n % 16 or k % 16:
        say_once(f"the portable path multiplies a {n} x {k} weight in bf16: not multiples of 16.")
        return False
    return True


def _scaled_product(
    x: Tensor, x_scale: Tensor, weight: Tensor, w_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    # torch checks the strides of a dimension of size 1 too, which these views make the usual ones.
    scales = packed(x_scale).flatten().view(-1, 1), packed(w_scale).view(1, -1)
    x = packed(x).flatten().view(x.shape)
    return torch._scaled_mm(x, packed(weight).t(), *scales, bias, out_dtype=torch.bfloat16)


def _to_bf16(x: Tensor, scale: Tensor | None, group: int) -> Tensor:
    return cast(x, torch.bfloat16) if scale is None else dequantized(x, scale, (1, group))


def _add_adapter(y: Tensor, low: Tensor | None, up: Tensor | None) -> Tensor:
    if low is None or up is None:
        return y
    return y.addmm_(cast(low, torch.bfloat16), cast(up, torch.bfloat16).t())
