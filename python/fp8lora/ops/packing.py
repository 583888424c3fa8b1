"""Packs the adapters that share a GEMM into its one pair of matrices, differentiably.

`a [R, K]` stacks their down-projections, each times its scaling. `b [N, R]` holds their
up-projections along its diagonal. Each adapter's rank is padded with zeros, for 16-byte loads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import has_kernels, packed
from .checks import ceil_div
from .gemm import RANK_MULTIPLE


class Factors(NamedTuple):
    a: Tensor  # [r, K]
    b: Tensor  # [n, r]
    scaling: float
    first_feature: int  # where its n outputs start among the GEMM's N

    @property
    def padded_rank(self) -> int:
        return ceil_div(self.a.shape[0], RANK_MULTIPLE) * RANK_MULTIPLE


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


class Packing:
    """Where each factor goes. That is worked out once, and the values are read at every call."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.parts: list[Tensor] = []
        self.shapes: list[tuple[int, int]] = []  # of the packed matrices
        self.owners: list[int] = []  # each part's matrix
        self.corners: list[int] = []  # and its first row and column there
        self.multipliers: list[float] = []
        for group in groups:
            rank = 0
            for f in group.factors:
                self.parts += [f.a, f.b]
                self.owners += [len(self.shapes), len(self.shapes) + 1]
                self.corners += [rank, 0, f.first_feature, rank]
                self.multipliers += [f.scaling, 1.0]
                rank += f.padded_rank
            self.shapes += [(rank, group.factors[0].a.shape[1]), (group.features, rank)]

    def pack(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """The first group's `a` and `b`, then the second's, and so on."""
        if self._fits_kernel(dtype):
            return _PackInOneLaunch.apply(self, *self.parts)
        return [matrix for group in self.groups for matrix in reference(group, dtype)]

    def _fits_kernel(self, dtype: torch.dtype) -> bool:
        if torch.compiler.is_compiling() or not self.parts or dtype != torch.bfloat16:
            return False
        return has_kernels(self.parts[0].device) and all(
            type(part) in (Tensor, torch.nn.Parameter)
            and part.dtype in (torch.float32, torch.bfloat16)
            and part.is_contiguous()
            for part in self.parts
        )

    def copy(self, matrices: Sequence[Tensor], parts: Sequence[Tensor], *, unpack: bool) -> None:
        owners = [matrices[i] for i in self.owners]
        torch.ops._fp8lora.copy_blocks.default(
            owners, parts, self.corners, self.multipliers, unpack
        )


class _PackInOneLaunch(torch.autograd.Function):
    """`parts` are the packing's own again, where autograd can see them."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, *parts: Tensor) -> tuple[Tensor, ...]:
        sizes = [rows * columns for rows, columns in packing.shapes]
        pieces = parts[0].new_zeros(sum(sizes), dtype=torch.bfloat16).split(sizes)
        matrices = [piece.view(shape) for piece, shape in zip(pieces, packing.shapes, strict=True)]
        packing.copy(matrices, parts, unpack=False)
        ctx.packing = packing
        return tuple(matrices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        parts = [torch.empty_like(part) for part in ctx.packing.parts]
        ctx.packing.copy([packed(gradient) for gradient in gradients], parts, unpack=True)
        return None, *parts
