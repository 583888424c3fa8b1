"""Packs the adapters that share a GEMM into its one pair of matrices, differentiably.

`a [R, K]` stacks their down-projections, each times its scaling. `b [N, R]` holds their
up-projections along its diagonal. R is their total rank, padded with zeros for TMA.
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


class Group(NamedTuple):
    factors: list[Factors]
    features: int


def _padded(rank: int) -> int:
    return ceil_div(rank, RANK_MULTIPLE) * RANK_MULTIPLE


def reference(group: Group, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    a = torch.cat([f.a * f.scaling for f in group.factors])
    blocks = [
        F.pad(f.b, (0, 0, f.first_feature, group.features - f.first_feature - f.b.shape[0]))
        for f in group.factors
    ]
    padding = _padded(a.shape[0]) - a.shape[0]
    return F.pad(a, (0, 0, 0, padding)).to(dtype), F.pad(torch.cat(blocks, 1), (0, padding)).to(
        dtype
    )


class _PackInOneLaunch(torch.autograd.Function):
    """`parts` are the groups' own `a` and `b` tensors again, where autograd can see them."""

    @staticmethod
    def forward(ctx: Any, groups: Sequence[Group], *parts: Tensor) -> tuple[Tensor, ...]:
        shapes: list[tuple[int, int]] = []
        owners, corners, factors = [], [], []
        for group in groups:
            rank = 0
            for a, _, scaling, first_feature in group.factors:
                owners += [len(shapes), len(shapes) + 1]
                corners += [rank, 0, first_feature, rank]
                factors += [scaling, 1.0]
                rank += a.shape[0]
            shapes += [(_padded(rank), a.shape[1]), (group.features, _padded(rank))]
        sizes = [rows * columns for rows, columns in shapes]
        pieces = parts[0].new_zeros(sum(sizes), dtype=torch.bfloat16).split(sizes)
        matrices = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        torch.ops._fp8lora.copy_blocks(
            [matrices[i] for i in owners], parts, corners, factors, False
        )
        ctx.layout = owners, corners, factors, [(part.shape, part.dtype) for part in parts]
        return tuple(matrices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        owners, corners, factors, kinds = ctx.layout
        matrices = [packed(gradient) for gradient in gradients]
        parts = [matrices[0].new_empty(shape, dtype=dtype) for shape, dtype in kinds]
        torch.ops._fp8lora.copy_blocks([matrices[i] for i in owners], parts, corners, factors, True)
        return None, *parts


def _fits_kernel(parts: Sequence[Tensor], dtype: torch.dtype) -> bool:
    if torch.compiler.is_compiling() or not parts or dtype != torch.bfloat16:
        return False
    return has_kernels(parts[0].device) and all(
        type(part) in (Tensor, torch.nn.Parameter)
        and part.dtype in (torch.float32, torch.bfloat16)
        and part.is_contiguous()
        for part in parts
    )


def pack(
    groups: Sequence[Group], dtype: torch.dtype
) -> list[tuple[Tensor, Tensor] | tuple[None, None]]:
    """`a` and `b` for each group; both are None for one with no adapter."""
    used = [group for group in groups if group.factors]
    parts = [part for group in used for f in group.factors for part in (f.a, f.b)]
    if _fits_kernel(parts, dtype):
        matrices = iter(_PackInOneLaunch.apply(used, *parts))
    else:
        matrices = iter([matrix for group in used for matrix in reference(group, dtype)])
    return [(next(matrices), next(matrices)) if g.factors else (None, None) for g in groups]
