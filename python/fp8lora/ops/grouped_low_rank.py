"""`low_rank`'s products for rows that are sorted by expert, each with its expert's factor.

With `tokens [rows]`, the rows are `x[tokens]`, which the kernels never write out. Ranks come in
multiples of 8.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import aligned, packed
from .gemm import RANK_MULTIPLE
from .low_rank import fits_kernel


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
    torch.ops._fp8lora.grouped_to_ranks.default(aligned(x), packed(factors), ends, tokens, out)
    return out


def over_tokens(x: Tensor, tokens: Tensor | None, low: Tensor, ends: Tensor) -> Tensor:
    """`[E, K, R]`: each expert's `rows.T @ low [rows, R]`."""
    if not fits_kernel(x, low):
        sums = torch._grouped_mm(_rows(x, tokens).t(), low, ends)[:, : x.shape[1]]
        # An empty sum is zero, whether or not torch's kernel for this device writes it.
        return sums.masked_fill_((ends == F.pad(ends[:-1], (1, 0)))[:, None, None], 0)
    out = x.new_empty(ends.shape[0], x.shape[1], low.shape[1])
    torch.ops._fp8lora.grouped_over_tokens.default(aligned(x), aligned(low), ends, tokens, out)
    return out
