"""Keys and values in e4m3, with a scale for each token and head.

A scale is a power of two, so a rounded head is exact in bf16. The trainer attends to such heads,
and the sampler to what it reads back from its pages: the same bits.
"""

import torch
from torch import Tensor

from fp8lora.ops.attention import causal
from fp8lora.ops.attention.paged import Paged, Step, store_rows
from fp8lora.ops.backend import aligned

# As in `csrc/attention/fp8_cache.cu`.
_SMALLEST_AMAX, _HEADROOM = 2.0**-100, 2.0**-7
_EXPONENT_BITS = 0x7F800000


def cell_bytes(dim: int) -> int:
    """For one token and head: its key, its value, and their two scales."""
    return 2 * dim + 8


def of_cells(cells: Tensor, step: Step) -> Paged:
    """`cells` is `[pages, page_size, heads, cell]`, in any dtype, with a head's side by side.

    It only gives the room: a head's scales all follow its keys and values, which stay aligned.
    """
    heads = cells.transpose(1, 2).view(torch.float8_e4m3fn)
    *outer, page_size, cell = heads.shape
    sizes = [page_size * (cell - cell_bytes(0)), page_size * cell_bytes(0)]
    data, scales = (
        part.unflatten(2, (page_size, -1)).transpose(1, 2)
        for part in heads.view(*outer, -1).split(sizes, dim=2)
    )
    keys, values = data.chunk(2, dim=3)
    return Paged(keys, values, step, scales.view(torch.float32))


def reference(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes, and the scale that puts each head's largest value between 128 and 256.

    A head with a value that is not finite gets an infinite scale.
    """
    amax = heads.abs().amax(-1, keepdim=True).float().clamp_min(_SMALLEST_AMAX)
    scale = (amax.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * _HEADROOM
    return (heads.float() / scale).to(torch.float8_e4m3fn), scale


def reference_rounded(heads: Tensor) -> Tensor:
    data, scale = reference(heads)
    return (data.float() * scale).to(heads.dtype)


def rounded(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """What `[batch, length, heads, dim]` would be after a stay in the cache."""
    if not causal.has_kernel(k, dim := k.shape[3]):
        return reference_rounded(k), reference_rounded(v)
    out = k.new_empty(2, *k.shape)
    torch.ops._fp8lora.round_heads.default(_rows(k), _rows(v), dim, out)
    return out[0], out[1]


def store(k: Tensor, v: Tensor, cache: Paged, slots: Tensor) -> None:
    """Puts each token's heads at its slot, as `Rotary.to_cache` does."""
    assert cache.scales is not None
    if causal.has_kernel(k, k.shape[3]):
        pages = cache.keys, cache.values, cache.scales
        torch.ops._fp8lora.store_heads.default(_rows(k), _rows(v), *pages, slots)
        return
    data, scales = zip(reference(k), reference(v), strict=True)
    for to, heads in zip((cache.keys, cache.values), data, strict=True):
        store_rows(to.view(torch.uint8), heads.view(torch.uint8), slots)
    store_rows(cache.scales, torch.cat(scales, dim=3), slots)


def _rows(heads: Tensor) -> Tensor:
    return aligned(heads.flatten(2).flatten(0, 1))
