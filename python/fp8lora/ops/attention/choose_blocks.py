"""Which keys a query sees, if an indexer picks them in blocks. Its batch has no say in that.

A block's score is the sum, over the query's heads, of their positive products with its key. The
query sees its `budget` best among the whole blocks so far, and its own unfinished one. Ties go to
the earlier block.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fp8lora.ops.backend import aligned, has_kernels, packed

# The reference rounds normed heads to multiples of its inverse. A score then fits in fp64's 53
# bits, so its terms add up alike in any order.
_GRID = 2.0**16


class Blocks(NamedTuple):
    """Their keys, in pages. Block b's is a sequence's key number `(b + 1) * spacing - 1`."""

    keys: Tensor  # [pages, page_size, dim]
    page_table: Tensor  # [sequences, pages], int32
    spacing: int
    most: int  # whole blocks in a sequence

    @classmethod
    def of_one_sequence(cls, keys: Tensor) -> Self:
        return cls(aligned(keys)[None], keys.new_zeros(1, 1, dtype=torch.int32), 1, len(keys))


class Choice(NamedTuple):
    """A query sees the first `counts` of its `keys`, which ascend. The rest repeat its own."""

    keys: Tensor  # [queries, (budget + 1) * block]
    counts: Tensor

    def of_queries(self, queries: slice) -> "Choice":
        return Choice(self.keys[queries], self.counts[queries])


def choose_blocks(
    queries: Tensor, sequences: Tensor, positions: Tensor, blocks: Blocks, block: int, budget: int
) -> Choice:
    """For `queries [n, heads, dim]`, each at a position in a sequence. A `block` is so many tokens.
    The keys of those that are not yet whole may hold anything."""
    fits = queries.dtype == blocks.keys.dtype == torch.bfloat16 and queries.shape[2] % 8 == 0
    if not (fits and has_kernels(queries.device)):
        return reference(queries, sequences, positions, blocks, block, budget)
    scores = queries.new_empty(len(queries), blocks.most, dtype=torch.float32)
    shapes = (len(queries), (budget + 1) * block), (len(queries),)
    choice = Choice._make(queries.new_empty(shape, dtype=torch.int32) for shape in shapes)
    inputs = packed(queries), packed(sequences.long()), packed(positions.long()), *blocks[:3]
    torch.ops._fp8lora.choose_blocks.default(*inputs, block, scores, *choice)
    return choice


def reference(
    queries: Tensor, sequences: Tensor, positions: Tensor, blocks: Blocks, block: int, budget: int
) -> Choice:
    def on_grid(x: Tensor) -> Tensor:
        return (x.double() * _GRID).round_()

    numbers = torch.arange(max(blocks.most, budget), device=queries.device)
    scores = queries.new_zeros(len(queries), len(numbers), dtype=torch.float32)
    ends, page_size = (numbers[: blocks.most] + 1) * blocks.spacing - 1, blocks.keys.shape[1]
    for sequence in sequences.unique().tolist():
        keys = blocks.keys[blocks.page_table[sequence, ends // page_size], ends % page_size]
        products = on_grid(queries[own := sequences == sequence]) @ on_grid(keys).t()
        scores[own, : blocks.most] = products.relu_().sum(1).float()

    whole = (positions[:, None] + 1) // block
    # While there is room, the unfinished block comes next.
    ranked = scores.where(numbers < whole, -torch.inf).argsort(descending=True, stable=True)
    picked = torch.cat([ranked[:, :budget].sort().values, whole.clamp(min=budget)], dim=1)
    places = picked[..., None] * block + torch.arange(block, device=queries.device)
    counts = positions + 1 - (whole[:, 0] - budget).clamp(min=0) * block
    return Choice(places.flatten(1).minimum(positions[:, None]).int(), counts.int())
