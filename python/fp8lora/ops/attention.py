"""Causal attention over the segments of one row, with no padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import flash
from .backend import aligned, autocast, has_kernels, use_kernel
from .segments import Gather, Segments

KERNEL_HEAD_DIMS = (64, 128)


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None = None
) -> Tensor:
    """`[tokens, heads, dim]` in and out. A query sees its last `window` keys, itself included."""
    q, k, v = map(autocast, (q, k, v))
    if window is not None and window >= segments.most_keys:
        window = None
    if use_kernel(q.device, _is_tuned(q), "attention of this dtype or head size"):
        return _HopperAttention.apply(q, k, v, segments, scale, window)
    if _torch_has_flash(q):
        return flash.torch_forward(q, *_gathered(k, v, segments), segments, scale, window)[0]
    return reference(q, k, v, segments, scale, window)


def is_fastest(q: Tensor) -> bool:
    """Whether this beats torch's own attention even on a batch with no padding to save."""
    return _is_tuned(q) and has_kernels(q.device) and flash.flash3() is not None


def reference(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None = None
) -> Tensor:
    """One segment at a time."""
    k, v = _gathered(k, v, segments)
    counts = segments.query_counts, segments.key_counts, segments.key_counts
    pieces = [x.transpose(0, 1)[None].split(n, 2) for x, n in zip((q, k, v), counts, strict=True)]
    outputs = []
    for own_q, own_k, own_v in zip(*pieces, strict=True):
        queries, keys = own_q.shape[2], own_k.shape[2]
        sees = None
        if window or queries < keys:
            sees = q.new_ones((queries, keys), dtype=torch.bool).tril_(keys - queries)
            sees.triu_(keys - queries - (window or keys) + 1)
        output = F.scaled_dot_product_attention(
            own_q, own_k, own_v, sees, is_causal=sees is None, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _is_tuned(q: Tensor) -> bool:
    return q.dtype == torch.bfloat16 and q.shape[-1] in KERNEL_HEAD_DIMS


def _torch_has_flash(q: Tensor) -> bool:
    if not (q.is_cuda and q.itemsize == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256):
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _gathered(k: Tensor, v: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    if not segments.shares_keys:
        return k, v
    rows = segments.keys_from_tokens.rows
    return k.index_select(0, rows), v.index_select(0, rows)


def _matrix(heads: Tensor) -> Tensor:
    return aligned(heads.flatten(1))


def _sum_rows(x: Tensor, gather: Gather) -> Tensor:
    """Unlike `index_add_`, it sums in fp32 and in a fixed order."""
    count = len(gather.rows) if gather.offsets is None else len(gather.offsets) - 1
    out = x.new_empty((count, *x.shape[1:]))
    torch.ops._fp8lora.sum_rows.default(_matrix(x), *gather, out.flatten(1))
    return out


class _HopperAttention(torch.autograd.Function):
    """Shared keys are gathered again for the backward: their copies can outweigh a whole layer."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        scale: float,
        window: int | None,
    ) -> Tensor:
        keys, values = k, v
        if segments.shares_keys:
            keys, values = (_sum_rows(x, segments.keys_from_tokens) for x in (k, v))
        out, lse = flash.hopper_forward(q, keys, values, segments, scale, window)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments, ctx.scale, ctx.window = segments, scale, window
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        segments: Segments = ctx.segments
        if segments.shares_keys:
            k, v = (_sum_rows(x, segments.keys_from_tokens) for x in (k, v))
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        torch.ops._fp8lora.attention_backward.default(
            *map(_matrix, (d_out, q, k, v, out)),
            lse,
            segments.query_tiles,
            segments.key_tiles,
            ctx.scale,
            ctx.window or segments.most_keys,
            torch.empty_like(lse),
            *(gradient.flatten(1) for gradient in (dq, dk, dv)),
        )
        if segments.shares_keys:
            dk, dv = (_sum_rows(x, segments.tokens_from_keys) for x in (dk, dv))
        return dq, dk, dv, None, None, None
