"""Packs the adapters of a stack of experts into `a [E, R, K]` and `b [E, N, R]`.

PEFT's A is `[E * r, K]`, and its B is `[N, r * E]`, where the expert varies fastest. As in
`packing`, `a` takes the scaling, each rank is padded, and the ranks lie side by side in memory.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.adapter.packing import Factors, Layout, padded
from fp8lora.ops.backend import packed
from fp8lora.ops.gemm.dense import RANK_MULTIPLE


class StackPacking(Layout):
    """It gives the `a` and `b` of one stack of `count` experts."""

    def __init__(self, factors: Sequence[Factors], count: int) -> None:
        super().__init__(factors)
        self._factors, self._count = factors, count
        self._ranks = [f.a.shape[0] // count for f in factors]
        self._firsts = [0, *accumulate(map(padded, self._ranks))]

    def _write(self, dtype: torch.dtype) -> Sequence[Tensor]:
        if not self._fits_kernel(dtype):
            return self.reference(dtype)
        a, b = self.parts[:2]
        a_transposed = a.new_empty(self._count, a.shape[1], self._firsts[-1], dtype=dtype)
        b = b.new_empty(self._count, b.shape[0], self._firsts[-1], dtype=dtype)
        self._copy(a_transposed, b, self.parts, unpack=False)
        return a_transposed.mT, b

    def unpack(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        results, (da, db) = [part.new_empty(part.shape) for part in self.parts], gradients
        if self._fits_kernel(da.dtype):
            self._copy(packed(da.mT), packed(db), results, unpack=True)
            return results
        for i, f in enumerate(self._factors):
            own = slice(self._firsts[i], self._firsts[i] + self._ranks[i])
            self._a_by_expert(results[2 * i]).copy_(da.mT[:, :, own]).mul_(f.scaling)
            self._b_by_expert(results[2 * i + 1]).copy_(db[:, :, own])
        return results

    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]:
        def side_by_side(matrices: list[Tensor]) -> Tensor:
            widened = [F.pad(m.to(dtype), (0, -m.shape[2] % RANK_MULTIPLE)) for m in matrices]
            return torch.cat(widened, 2).contiguous()

        downs = [self._a_by_expert(f.a * f.scaling) for f in self._factors]
        ups = [self._b_by_expert(f.b) for f in self._factors]
        return side_by_side(downs).mT, side_by_side(ups)

    def _copy(
        self, a_transposed: Tensor, b: Tensor, parts: Sequence[Tensor], *, unpack: bool
    ) -> None:
        for i, f in enumerate(self._factors):
            own = parts[2 * i], parts[2 * i + 1], self._firsts[i], f.scaling
            torch.ops._fp8lora.copy_stack.default(a_transposed, b, *own, unpack)

    def _a_by_expert(self, a: Tensor) -> Tensor:
        """`[E, K, r]`"""
        return a.unflatten(0, (self._count, -1)).mT

    def _b_by_expert(self, b: Tensor) -> Tensor:
        """`[E, N, r]`"""
        return b.unflatten(1, (-1, self._count)).permute(2, 0, 1)
