"""Causal attention over the segments of one row, with no padding."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.attention import flash
from fp8lora.ops.attention.segments import Gather, Segments
from fp8lora.ops.backend import aligned, autocast, has_kernels, use_kernel
from fp8lora.ops.ordered import sum_by_owner

KERNEL_HEAD_DIMS = (64, 128)  # of our backward and our decode


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None = None
) -> Tensor:
    """`[tokens, heads, dim]` in and out. A query sees its last `window` keys, itself included."""
    return _Function.apply(Attention(segments, scale, window), *map(autocast, (q, k, v)))


def has_kernel(like: Tensor, head_dim: int) -> bool:
    """Whether both directions run on flash kernels: ours, or for wide heads torch's backward."""
    fits = like.dtype == torch.bfloat16 and padded_dim(head_dim) in flash.FLASH3_FEWEST_QUERIES
    return fits and like.numel() > 0 and has_kernels(like.device)


def padded_dim(head_dim: int) -> int:
    """On Hopper, zeros fill a head up to a size that the kernels take. They change no sum."""
    sizes = (size for size in flash.FLASH3_FEWEST_QUERIES if size >= head_dim)
    return head_dim if head_dim % 8 else next(sizes, head_dim)


def padded(heads: Tensor) -> Tensor:
    dim = heads.shape[-1]
    missing = padded_dim(dim) - dim
    return F.pad(heads, (0, missing)) if missing and has_kernel(heads, dim) else heads


def unpadded(heads: Tensor, dim: int) -> Tensor:
    return heads if heads.shape[-1] == dim else heads[..., :dim].contiguous()


def is_batch_invariant(like: Tensor, head_dim: int) -> bool:
    """Whether, with no window, a query's result depends on its own sequence alone."""
    fits = like.dtype == torch.bfloat16 and padded_dim(head_dim) in flash.FLASH3_FEWEST_QUERIES
    return fits and has_kernels(like.device) and flash.flash3() is not None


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
    """The two directions, without autograd."""

    def __init__(self, segments: Segments, scale: float, window: int | None) -> None:
        self._segments, self._scale = segments, scale
        self._window = window if window and window < segments.most_keys else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        """All that it returns has padded heads."""
        q, k, v = padded(q), padded(k), padded(v)
        arguments = q, *self._gathered(k, v), self._segments, self._scale, self._window
        if is_batch_invariant(q, q.shape[2]) or _use_kernel(q):
            return Attended(q, k, v, *flash.fastest_forward(*arguments))
        if _torch_has_flash(q):
            return Attended(q, k, v, *flash.torch_forward(*arguments))
        return Attended(q, k, v, reference(*arguments), None)

    def backward(self, d_out: Tensor, saved: Attended) -> tuple[Tensor, Tensor, Tensor]:
        segments, scale, window = self._segments, self._scale, self._window
        dim, d_out = d_out.shape[2], padded(d_out)
        inputs = saved.q, *self._gathered(saved.k, saved.v)
        if saved.lse is None:
            with torch.enable_grad():
                q, k, v = (x.detach().requires_grad_() for x in inputs)
                out = reference(q, k, v, segments, scale, window)
            dq, dk, dv = torch.autograd.grad(out, (q, k, v), d_out)
        elif _use_kernel(saved.q):
            dq, dk, dv = self._launch_backward(d_out, inputs, saved.out, saved.lse)
        else:
            dq, dk, dv = flash.torch_backward(
                d_out, *inputs, saved.out, saved.lse, segments=segments, scale=scale, window=window
            )
        if segments.shares_keys:
            dk, dv = (_sum_rows(x, segments.tokens_from_keys) for x in (dk, dv))
        return unpadded(dq, dim), unpadded(dk, dim), unpadded(dv, dim)

    def _gathered(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self._segments.shares_keys:
            return k, v
        gather = self._segments.keys_from_tokens
        return _sum_rows(k, gather), _sum_rows(v, gather)

    def _launch_backward(
        self, d_out: Tensor, inputs: tuple[Tensor, ...], out: Tensor, lse: Tensor
    ) -> list[Tensor]:
        gradients = [x.new_empty(x.shape) for x in inputs]
        torch.ops._fp8lora.attention_backward.default(
            *(aligned(x.flatten(1)) for x in (d_out, *inputs, out)),
            lse,
            self._segments.query_tiles,
            self._segments.key_tiles,
            self._scale,
            self._window or self._segments.most_keys,
            torch.empty_like(lse),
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


def _is_tuned(like: Tensor, head_dim: int) -> bool:
    return like.dtype == torch.bfloat16 and head_dim in KERNEL_HEAD_DIMS


def _use_kernel(q: Tensor) -> bool:
    return use_kernel(q.device, _is_tuned(q, q.shape[2]), "attention of this dtype or head size")


def _torch_has_flash(q: Tensor) -> bool:
    if not (q.is_cuda and q.itemsize == 2 and q.shape[2] % 8 == 0 and q.shape[2] <= 256):
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(q.device) >= (8, 0)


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
