"""Packs the adapters of a stack of experts into `a [E, R, K]` and `b [E, N, R]`.

PEFT's A is `[E * r, K]`, and its B is `[N, r * E]`, where the expert varies fastest. As in
`packing`, `a` takes the scaling, each rank is padded, and the ranks lie side by side in memory.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import packed
from .gemm import RANK_MULTIPLE
from .packing import Factors, are_plain, fits_kernel, pack_with_autograd


class StackPacking:
    """As `Packing`, for one stack of `count` experts."""

    def __init__(self, factors: Sequence[Factors], count: int) -> None:
        self._factors, self._count = factors, count
        self.parts = [part for f in factors for part in (f.a, f.b)]
        self._is_plain = are_plain(self.parts)

    def pack(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """`a` and `b`. Call it without autograd."""
        if not self._fits_kernel(dtype):
            return self.reference(dtype)
        ranks = sum(_padded(len(f.a) // self._count) for f in self._factors)
        a, b = self.parts[:2]
        a_transposed = a.new_empty(self._count, a.shape[1], ranks, dtype=dtype)
        b = b.new_empty(self._count, len(b), ranks, dtype=dtype)
        for copy in self._copies(a_transposed, b, self.parts):
            torch.ops._fp8lora.copy_stack.default(*copy, False)
        return a_transposed.mT, b

    def unpack(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `parts`, from those of `a` and `b`."""
        results = [part.new_empty(part.shape) for part in self.parts]
        da, db = gradients
        for place, part, factor in self._copies(packed(da.mT), packed(db), results):
            if self._fits_kernel(da.dtype):
                torch.ops._fp8lora.copy_stack.default(place, part, factor, True)
            else:
                part.copy_(place).mul_(factor)
        return results

    def pack_differentiably(self, dtype: torch.dtype) -> Sequence[Tensor]:
        if self._fits_kernel(dtype):
            return pack_with_autograd(self, dtype, *self.parts)
        return self.reference(dtype)

    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]:
        def side_by_side(matrices: list[Tensor]) -> Tensor:
            padded = [F.pad(m.to(dtype), (0, -m.shape[2] % RANK_MULTIPLE)) for m in matrices]
            return torch.cat(padded, 2).contiguous()

        downs = [self._a_by_expert(f.a * f.scaling) for f in self._factors]
        ups = [self._b_by_feature(f.b).transpose(0, 1) for f in self._factors]
        return side_by_side(downs).mT, side_by_side(ups)

    def _fits_kernel(self, dtype: torch.dtype) -> bool:
        return self._is_plain and fits_kernel(self.parts[0].device, dtype)

    def _copies(
        self, a_transposed: Tensor, b: Tensor, parts: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Each part's place, the part in that shape, and its multiplier."""
        first = 0
        for f, own_a, own_b in zip(self._factors, parts[::2], parts[1::2], strict=True):
            rank = len(f.a) // self._count
            yield a_transposed.narrow(2, first, rank), self._a_by_expert(own_a), f.scaling
            yield b.narrow(2, first, rank).transpose(0, 1), self._b_by_feature(own_b), 1.0
            first += _padded(rank)

    def _a_by_expert(self, a: Tensor) -> Tensor:
        """`[E, K, r]`"""
        return a.unflatten(0, (self._count, -1)).mT

    def _b_by_feature(self, b: Tensor) -> Tensor:
        """`[N, E, r]`"""
        return b.unflatten(1, (-1, self._count)).mT


def _padded(rank: int) -> int:
    return rank + -rank % RANK_MULTIPLE
