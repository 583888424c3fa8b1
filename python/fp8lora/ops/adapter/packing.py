"""Packs the adapters that share a GEMM into its one pair of matrices.

`a [R, K]` stacks their down-projections, each times its scaling. `b [N, R]` holds their
up-projections along its diagonal. Each adapter's rank is padded with zeros, for 16-byte loads.
The kernels want the ranks side by side in memory, so `a` is column-major.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.backend import aligned, has_kernels, is_aligned
from fp8lora.ops.gemm.dense import RANK_MULTIPLE

Rearrange = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def padded(rank: int) -> int:
    return rank + -rank % RANK_MULTIPLE


class Factors(NamedTuple):
    a: Tensor  # [r, K]
    b: Tensor  # [n, r]
    scaling: float
    first_feature: int  # where its n outputs start among the GEMM's N

    @property
    def padded_rank(self) -> int:
        return padded(self.a.shape[0])


class Group(NamedTuple):
    factors: list[Factors]  # at least one
    features: int


def reference(group: Group, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    downs, ups = [], []
    for f in group.factors:
        padding = f.padded_rank - f.a.shape[0]
        later_features = group.features - f.first_feature - f.b.shape[0]
        downs.append(F.pad(f.a * f.scaling, (0, 0, 0, padding)))
        ups.append(F.pad(f.b, (0, padding, f.first_feature, later_features)))
    return torch.cat(downs).to(dtype), torch.cat(ups, 1).to(dtype)


class Layout(ABC):
    """Where each factor goes. That is worked out once, and the values are read at every call."""

    def __init__(self, factors: Sequence[Factors]) -> None:
        self.parts = [part for f in factors for part in (f.a, f.b)]
        self._is_plain = len(self.parts) > 0 and all(map(_is_plain, self.parts))

    def pack(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """Call it without autograd."""
        return self._write(dtype) if self._is_writable() else self.reference(dtype)

    def pack_differentiably(self, dtype: torch.dtype) -> Sequence[Tensor]:
        if self._fits_kernel(dtype):
            return Rearranged.apply(lambda parts: self.pack(dtype), self.unpack, *self.parts)
        return self.reference(dtype)

    @abstractmethod
    def unpack(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `parts`, from those of the packed matrices."""

    @abstractmethod
    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]: ...

    @abstractmethod
    def _write(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """The reference's matrices, with each part copied straight to its place."""

    def _is_writable(self) -> bool:
        return self._is_plain and not torch.compiler.is_compiling()

    def _fits_kernel(self, dtype: torch.dtype) -> bool:
        return self._is_writable() and dtype == torch.bfloat16 and has_kernels(self.parts[0].device)


class Packing(Layout):
    """It gives the first group's `a` and `b`, then the second's, and so on."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        super().__init__([f for group in groups for f in group.factors])
        self._owners: list[int] = []  # each part's packed matrix
        self._corners: list[int] = []  # and its first row and column there
        self._multipliers: list[float] = []
        self._views: list[tuple[tuple[int, int], tuple[int, int], int]] = []  # of one buffer
        self._size = 0
        for group in groups:
            rank = 0
            for f in group.factors:
                self._owners += [len(self._views), len(self._views) + 1]
                self._corners += [rank, 0, f.first_feature, rank]
                self._multipliers += [f.scaling, 1.0]
                rank += f.padded_rank
            a = (rank, group.factors[0].a.shape[1]), (1, rank)
            for shape, strides in (a, ((group.features, rank), (rank, 1))):
                self._views.append((shape, strides, self._size))
                self._size += shape[0] * shape[1]

    def unpack(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.empty_like(part) for part in self.parts]
        if gradients and self._fits_kernel(gradients[0].dtype):
            matrices = [(aligned if i % 2 else _either_way)(g) for i, g in enumerate(gradients)]
            self._copy(matrices, results, unpack=True)
            return results
        for i, result in enumerate(results):
            result.copy_(self._block(gradients, i))
            if self._multipliers[i] != 1:
                result.mul_(self._multipliers[i])
        return results

    def reference(self, dtype: torch.dtype) -> list[Tensor]:
        return [matrix for group in self._groups for matrix in reference(group, dtype)]

    def _write(self, dtype: torch.dtype) -> Sequence[Tensor]:
        whole = self.parts[0].new_zeros(self._size, dtype=dtype)
        matrices = [whole.as_strided(*view) for view in self._views]
        if self._fits_kernel(dtype):
            self._copy(matrices, self.parts, unpack=False)
            return matrices
        with torch.no_grad():
            for i, part in enumerate(self.parts):
                torch.mul(part, self._multipliers[i], out=self._block(matrices, i))
        return matrices

    def _block(self, matrices: Sequence[Tensor], part: int) -> Tensor:
        (row, column), (rows, columns) = self._corners[2 * part :][:2], self.parts[part].shape
        return matrices[self._owners[part]][row : row + rows, column : column + columns]

    def _copy(self, matrices: Sequence[Tensor], parts: Sequence[Tensor], *, unpack: bool) -> None:
        places = self._owners, self._corners, self._multipliers
        torch.ops._fp8lora.copy_blocks.default(matrices, parts, *places, unpack)


def _is_plain(part: Tensor) -> bool:
    """Whether a kernel can read it."""
    is_float = part.dtype in (torch.float32, torch.bfloat16)
    return type(part) in (Tensor, torch.nn.Parameter) and is_float and part.is_contiguous()


def _either_way(a: Tensor) -> Tensor:
    """The kernel reads whole vectors, along the ranks or along the features."""
    return a if is_aligned(a) else aligned(a.t()).t()


class Rearranged(torch.autograd.Function):
    """`there(tensors)`, whose gradients `back` finds from those of its results alone."""

    @staticmethod
    def forward(ctx: Any, there: Rearrange, back: Rearrange, *tensors: Tensor) -> tuple:
        ctx.back = back
        return tuple(there(tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.back(gradients)
