"""Causal attention over the segments of one row, with no padding."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.attention import flash
from fp8lora.ops.attention.segments import TILE_ROWS, Gather, Segments
from fp8lora.ops.backend import aligned, autocast, has_kernels, multiprocessors, use_kernel
from fp8lora.ops.ordered import sum_by_owner

KERNEL_HEAD_DIMS = (64, 128, 256, 512)
WIDEST_SUMS = 256  # in a warpgroup's registers. The forward cuts a wider head in two
NO_WINDOW = 2**30  # as the kernels are told it


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    window: int | None = None,
    layer: Hashable = None,
) -> Tensor:
    """`[tokens, heads, dim]` in and out. A query sees its last `window` keys, itself included."""
    return _Function.apply(Attention(segments, scale, window, layer), *map(autocast, (q, k, v)))


def has_kernel(like: Tensor, head_dim: int) -> bool:
    """Whether our forward runs, so that a query's result depends on its own sequence alone."""
    fits = like.dtype == torch.bfloat16 and padded_dim(head_dim) in KERNEL_HEAD_DIMS
    return fits and has_kernels(like.device)


def padded_dim(head_dim: int) -> int:
    """On Hopper, zeros fill a head up to a size that the kernels take. They change no sum."""
    sizes = (size for size in KERNEL_HEAD_DIMS if size >= head_dim)
    return head_dim if head_dim % 8 else next(sizes, head_dim)


def padded(heads: Tensor) -> Tensor:
    dim = heads.shape[-1]
    missing = padded_dim(dim) - dim
    return F.pad(heads, (0, missing)) if missing and has_kernel(heads, dim) else heads


def unpadded(heads: Tensor, dim: int) -> Tensor:
    return heads if heads.shape[-1] == dim else heads[..., :dim].contiguous()


def room_to_fold(q: Tensor) -> Tensor | None:
    """Scratch for each block's finished spans, where they do not fit in its shared memory."""
    if q.shape[2] < WIDEST_SUMS:
        return None
    return q.new_empty(multiprocessors(q.device), TILE_ROWS, WIDEST_SUMS, dtype=torch.float32)


def reference(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """One segment at a time, on gathered keys and values."""
    counts = segments.query_counts, segments.key_counts, segments.key_counts
    pieces = zip(*map(Tensor.split, (q, k, v), counts), strict=True)
    return torch.cat([sequence_reference(q, k, v, scale, window) for q, k, v in pieces])


def sequence_reference(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    """The queries are those of the last keys."""
    queries, keys, sees = len(q), len(k), None
    if window or queries < keys:
        sees = q.new_ones((queries, keys), dtype=torch.bool).tril_(keys - queries)
        sees.triu_(keys - queries - (window or keys) + 1)
    if q.shape[2] > flash.WIDEST_HEAD:  # With shared keys, torch would hold every score.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    attended = F.scaled_dot_product_attention(
        q, k, v, sees, is_causal=sees is None, scale=scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1)


class Attended(NamedTuple):
    """Shared keys are not saved as gathered: their copies can outweigh a whole layer."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None


class Attention:
    """The two directions, without autograd. `layer` is its key in any `Prefix` of the segments."""

    def __init__(
        self, segments: Segments, scale: float, window: int | None, layer: Hashable = None
    ) -> None:
        self.segments, self._scale, self._layer = segments, scale, layer
        self._window = window if window and window < segments.most_keys else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        """All that it returns has padded heads."""
        q, k, v = padded(q), padded(k), padded(v)
        if prefix := self.segments.makes:
            prefix.keep(self._layer, k, v)
        if use_kernel(q.device, has_kernel(q, q.shape[2]), "attention of this dtype or head size"):
            return self._launch_forward(q, k, v)
        arguments = q, *self._gathered(k, v), self.segments, self._scale, self._window
        if flash.has_kernel(q):
            return Attended(q, k, v, *flash.forward(*arguments))
        return Attended(q, k, v, reference(*arguments), None)

    def backward(self, d_out: Tensor, saved: Attended) -> tuple[Tensor, Tensor, Tensor]:
        segments, scale, window = self.segments, self._scale, self._window
        dim, d_out = d_out.shape[2], padded(d_out)
        inputs = saved.q, *self._gathered(saved.k, saved.v)
        if saved.lse is None:
            with torch.enable_grad():
                q, k, v = (x.detach().requires_grad_() for x in inputs)
                out = reference(q, k, v, segments, scale, window)
            dq, dk, dv = torch.autograd.grad(out, (q, k, v), d_out)
        elif has_kernel(saved.q, dim):
            gathered = Attended(*inputs, saved.out, saved.lse)
            dq, dk, dv = launch_backward(d_out, gathered, segments, scale, window)
        else:
            dq, dk, dv = flash.backward(
                d_out, *inputs, saved.out, saved.lse, segments=segments, scale=scale, window=window
            )
        if segments.shares_keys:
            dk, dv = (_sum_rows(x, segments.tokens_from_keys) for x in (dk, dv))
        if segments.after:
            dk, dv = segments.after.take_gradients(self._layer, dk, dv)
        if segments.makes:
            dk, dv = segments.makes.give_gradients(self._layer, dk, dv)
        return unpadded(dq, dim), unpadded(dk, dim), unpadded(dv, dim)

    def again(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None) -> Attended:
        """What `forward` returned, given the part of it that was costly."""
        return Attended(padded(q), padded(k), padded(v), out, lse)

    def _after_prefix(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        prefix = self.segments.after
        return prefix.followed_by(self._layer, k, v) if prefix else (k, v)

    def _gathered(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self.segments.shares_keys:
            return k, v
        (k, v), gather = self._after_prefix(k, v), self.segments.keys_from_tokens
        return _sum_rows(k, gather), _sum_rows(v, gather)

    def _launch_forward(self, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        segments, out = self.segments, q.new_empty(q.shape)
        lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        torch.ops._fp8lora.attention.default(
            *(aligned(x.flatten(1)) for x in (q, *self._after_prefix(k, v))),
            segments.keys_from_tokens.rows if segments.shares_keys else None,
            segments.query_tiles,
            self._scale,
            self._window or NO_WINDOW,
            room_to_fold(q),
            out.flatten(1),
            lse,
        )
        return Attended(q, k, v, out, lse)


def launch_backward(
    d_out: Tensor,
    saved: Attended,
    segments: Segments,
    scale: float,
    window: int | None = None,
    mask: Tensor | None = None,
) -> list[Tensor]:
    """With each segment's keys gathered. `mask` is as in `csrc/attention/params.h`."""
    assert saved.lse is not None
    gradients = [x.new_empty(x.shape) for x in saved[:3]]
    torch.ops._fp8lora.attention_backward.default(
        *(aligned(x.flatten(1)) for x in (d_out, *saved[:4])),
        saved.lse,
        segments.query_tiles,
        segments.key_tiles,
        scale,
        window or NO_WINDOW,
        mask,
        torch.empty_like(saved.lse),
        *(gradient.flatten(1) for gradient in gradients),
    )
    return gradients


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        saved = attention.forward(q, k, v)
        ctx.attention = attention
        ctx.save_for_backward(*saved)
        return unpadded(saved.out, q.shape[2])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.attention.backward(d_out, Attended(*ctx.saved_tensors))


def _sum_rows(x: Tensor, gather: Gather) -> Tensor:
    rows, offsets = gather
    shape = (len(rows) if offsets is None else len(offsets) - 1, *x.shape[1:])
    if has_kernel(x, x.shape[2]):
        out = x.new_empty(shape)
        torch.ops._fp8lora.sum_rows.default(aligned(x.flatten(1)), rows, offsets, out.flatten(1))
        return out
    if offsets is None:
        return x.index_select(0, rows)
    owners = torch.repeat_interleave(offsets.diff(), output_size=len(rows))
    return sum_by_owner(x.index_select(0, rows).float(), owners, shape[0]).to(x.dtype)
