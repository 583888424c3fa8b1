"""`low_rank`'s products for rows that are sorted by expert, each with its expert's factor.

With `tokens [rows]`, the rows are `x[tokens]`, which the kernels never write out. Ranks come in
multiples of 8.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.adapter.low_rank import fits_kernel
from fp8lora.ops.backend import aligned, packed
from fp8lora.ops.gemm.dense import RANK_MULTIPLE


class Term(NamedTuple):
    """Stands for each expert's `rows.T @ low [rows, R]`."""

    x: Tensor
    tokens: Tensor | None
    low: Tensor


def _rows(x: Tensor, tokens: Tensor | None) -> Tensor:
    """torch's grouped product wants rows of whole 16-byte vectors."""
    rows = x if tokens is None else x.index_select(0, tokens)
    padding = -x.shape[1] % RANK_MULTIPLE
    return packed(F.pad(rows, (0, padding)) if padding else rows)


def to_ranks(x: Tensor, tokens: Tensor | None, factors: Tensor, ends: Tensor) -> Tensor:
    """`[rows, R]`: each row times its expert's of `factors [E, K, R]`."""
    if not fits_kernel(x, factors):
        rows = _rows(x, tokens)
        if padding := rows.shape[1] - x.shape[1]:
            factors = F.pad(factors, (0, 0, 0, padding)).contiguous()
        return torch._grouped_mm(rows, factors, ends)
    out = x.new_empty((x if tokens is None else tokens).shape[0], factors.shape[2])
    torch.ops._fp8lora.grouped_to_ranks.default(aligned(x), tokens, packed(factors), ends, out)
    return out


def over_tokens(first: Term, second: Term, ends: Tensor) -> list[Tensor]:
    """`[E, K, R]` for each. An adapter's two gradients are faster in one launch."""
    terms = first, second
    if not all(fits_kernel(term.x, term.low) for term in terms):
        return [_over_tokens(*term, ends) for term in terms]
    sums = [x.new_empty(ends.shape[0], x.shape[1], low.shape[1]) for x, _, low in terms]
    inputs = [own for x, tokens, low in terms for own in (aligned(x), tokens, aligned(low))]
    torch.ops._fp8lora.grouped_over_tokens.default(*inputs, ends, *sums)
    return sums


def _over_tokens(x: Tensor, tokens: Tensor | None, low: Tensor, ends: Tensor) -> Tensor:
    sums = torch._grouped_mm(_rows(x, tokens).t(), low, ends)[:, : x.shape[1]]
    # An empty sum is zero, whether or not torch's kernel for this device writes it.
    return sums.masked_fill_((ends == F.pad(ends[:-1], (1, 0)))[:, None, None], 0)
