"""LoRA dropout for a packed adapter. Each of its adapters has a mask of its own, never stored.

The mask is a hash of a seed, the token and the column, so every product can regenerate it. Nothing
here divides by the share that is kept: that is folded into `a` as it is packed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.backend import aligned, multiprocessors, use_kernel
from fp8lora.ops.checks import ceil_div

LEVELS = 2**16  # an element draws 16 bits, so a probability is rounded to this grid
SEEDS = 2**32


def _mix(x: Tensor) -> Tensor:
    """Chris Wellons' `lowbias32` hash, on 32-bit values held in int64."""
    x = (x ^ x >> 16) * 0x7FEB352D % SEEDS
    x = (x ^ x >> 15) * 0x846CA68B % SEEDS
    return x ^ x >> 16


def keeps(seed: Tensor, threshold: int, tokens: int, width: int) -> Tensor:
    """The mask, `[tokens, width]`. Two adjacent columns share one hash."""
    keys = _mix(seed ^ _mix(torch.arange(tokens, device=seed.device)))
    pairs = torch.arange(ceil_div(width, 2), device=seed.device)
    bits = _mix((keys[:, None] + pairs * 0x9E3779B9) % SEEDS)
    halves = bits % LEVELS >= threshold, bits // LEVELS >= threshold
    return torch.stack(halves, dim=-1).flatten(1)[:, :width]


def _use_kernel(x: Tensor) -> bool:
    tuned = x.dtype == torch.bfloat16 and x.shape[1] % 8 == 0
    return x.numel() > 0 and use_kernel(x.device, tuned, "LoRA dropout of this dtype or width")


class Dropout(NamedTuple):
    """One entry for each adapter."""

    rank_ends: list[int]  # where its ranks end among the packed ones
    thresholds: list[int]  # its probability, times `LEVELS`
    seeds: Tensor  # int64, below `SEEDS`; on the device, so that a CUDA graph draws new ones

    def _masks(self, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
        starts = [0, *self.rank_ends[:-1]]
        for start, end, threshold, seed in zip(starts, *self, strict=True):
            yield slice(start, end), keeps(seed, threshold, *like.shape)

    def down(self, x: Tensor, a: Tensor) -> Tensor:
        """`(x * mask) @ a.T`."""
        if not _use_kernel(x):
            return torch.cat([x.where(mask, 0) @ a[ranks].t() for ranks, mask in self._masks(x)], 1)
        low = x.new_empty((x.shape[0], a.shape[0]))
        torch.ops._fp8lora.dropout_down.default(aligned(x), aligned(a), low, *self)
        return low

    def a_gradient(self, x: Tensor, d_low: Tensor) -> Tensor:
        """`d_low.T @ (x * mask)`."""
        if not _use_kernel(x):
            masks = self._masks(x)
            return torch.cat([d_low[:, ranks].t() @ x.where(mask, 0) for ranks, mask in masks])
        # A thread block takes 64 columns, and two run on a multiprocessor.
        splits = max(1, 2 * multiprocessors(x.device) // ceil_div(x.shape[1], 64))
        partial_sums = x.new_empty((splits, d_low.shape[1], x.shape[1]), dtype=torch.float32)
        torch.ops._fp8lora.dropout_a_gradient.default(aligned(x), d_low, partial_sums, *self)
        return partial_sums.sum(0).to(x.dtype)

    def add_x_gradient(self, dx: Tensor, d_low: Tensor, a_transposed: Tensor) -> None:
        """`dx += (d_low @ a) * mask`."""
        if _use_kernel(dx):
            torch.ops._fp8lora.dropout_x_gradient.default(d_low, aligned(a_transposed), dx, *self)
            return
        for ranks, mask in self._masks(dx):
            dx += (d_low[:, ranks] @ a_transposed[:, ranks].t()).where(mask, 0)
