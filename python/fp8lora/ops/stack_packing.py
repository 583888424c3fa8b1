"""Packs the adapters of a stack of experts into `a [E, R, K]` and `b [E, N, R]`.

PEFT's A is `[E * r, K]`, and its B is `[N, r * E]`, where the expert varies fastest. `a` takes the
scaling. R is the sum of the adapters' ranks, padded with zeros.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .gemm import RANK_MULTIPLE
from .packing import Factors


class StackPacking:
    """As `Packing`, for one stack of `count` experts."""

    def __init__(self, factors: Sequence[Factors], count: int) -> None:
        self._factors, self._count = factors, count
        self.parts = [part for f in factors for part in (f.a, f.b)]

    def pack(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """`a` and `b`. Autograd can follow it."""
        downs = [self._as_a(f.a * f.scaling).to(dtype) for f in self._factors]
        ups = [
            self._as_b(f.b).to(dtype, memory_format=torch.contiguous_format) for f in self._factors
        ]
        a, b = (torch.cat(downs, 1), torch.cat(ups, 2)) if downs[1:] else (downs[0], ups[0])
        if padding := -a.shape[1] % RANK_MULTIPLE:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        return a, b.contiguous()

    def unpack(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `parts`, from those of `a` and `b`."""
        results, first = [], 0
        for f in self._factors:
            da, db = f.a.new_empty(f.a.shape), f.b.new_empty(f.b.shape)
            ranks = slice(first, first := first + len(f.a) // self._count)
            self._as_a(da).copy_(gradients[0][:, ranks]).mul_(f.scaling)
            self._as_b(db).copy_(gradients[1][:, :, ranks])
            results += [da, db]
        return results

    def _as_a(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(0, (self._count, -1))

    def _as_b(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (-1, self._count)).permute(2, 0, 1)
