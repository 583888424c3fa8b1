"""Attention over the blocks of keys that an indexer picks.

A query's choice and its result depend on its own sequence alone. On Hopper each query is a sequence
of the paged kernel, whose pages are the keys that it sees.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.attention import paged
from fp8lora.ops.attention.causal import attention, has_kernel, padded
from fp8lora.ops.attention.choose_blocks import Blocks, Choice, choose_blocks
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import attention_of_any_shape
from fp8lora.ops.elementwise.rotary import Rotary

QUERIES = 512  # at a time: each has a score for every block, and a mask over the keys


class Indexer(NamedTuple):
    """`tables` are `[rows, 2, turned]`: each row's cosines and sines."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float
    block: int  # tokens
    budget: int  # blocks

    @property
    def reach(self) -> int:
        """The longest sequence in which it would pick every block."""
        return (self.budget + 1) * self.block - 1

    def queries(self, heads: Tensor, tables: Tensor) -> Tensor:
        """`[tokens, heads, dim]` in and out."""
        return self._turned(heads, self.q_weight, tables)

    def keys(self, blocks: Tensor, tables: Tensor) -> Tensor:
        """From `[blocks, block, dim]` to `[blocks, dim]`. `tables` are their first tokens'."""
        first, *others = blocks.float().split(1, dim=1)
        means = sum(others, first) / self.block  # `mean` may add in an order that follows the shape
        return self._turned(means.to(blocks.dtype), self.k_weight, tables)[:, 0]

    def choose(
        self, queries: Tensor, sequences: Tensor, positions: Tensor, blocks: Blocks
    ) -> Choice:
        return choose_blocks(queries, sequences, positions, blocks, self.block, self.budget)

    def _turned(self, heads: Tensor, weight: Tensor, tables: Tensor) -> Tensor:
        cos, sin = tables.to(heads.dtype).transpose(0, 1).split(1)
        rotary = Rotary(heads.shape[1], cos, sin, weight.to(heads.dtype), eps=self.eps, offset=1.0)
        return rotary.forward(heads[None])[0][0]


def attend_to_rows(q: Tensor, k: Tensor, v: Tensor, choice: Choice, scale: float) -> Tensor:
    """`[rows, heads, dim]` each. The choice is among the rows of `k` and `v`."""
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    step = paged.Step(choice.keys, starts, choice.counts, 1, shares_spans=False)
    return paged.attend(q, paged.Paged(k[:, None], v[:, None], step), scale)


def sequence_attention(
    q: Tensor, k: Tensor, v: Tensor, indexer: Indexer, index: Sequence[Tensor], scale: float
) -> Tensor:
    """`[tokens, heads, dim]` in and out. The queries are those of the last keys. `index` is the
    indexer's queries and keys."""
    attend = _OnKernel.apply if has_kernel(q, q.shape[2]) else _masked
    earlier, near = len(k) - len(q), min(len(k), indexer.reach)
    queries, blocks, pieces = index[0], Blocks.of_one_sequence(index[1]), []
    if earlier < near:  # These see every key. Zeros stand for the queries before them.
        filled = F.pad(q[: near - earlier], (0, 0, 0, 0, earlier, 0))
        segments = Segments.rows(1, near, q.device)
        pieces.append(attention(filled, k[:near], v[:near], segments, scale)[earlier:])
    for start in range(max(earlier, near), len(k), QUERIES):
        end = min(len(k), start + QUERIES)
        own, asking = (x[start - earlier : end - earlier] for x in (q, queries))
        positions = torch.arange(start, end, device=q.device)
        so_far = blocks._replace(most=end // indexer.block)
        choice = indexer.choose(asking, torch.zeros_like(positions), positions, so_far)
        pieces.append(attend(own, k[:end], v[:end], choice, scale))
    return torch.cat(pieces)


def _masked(q: Tensor, k: Tensor, v: Tensor, choice: Choice, scale: float) -> Tensor:
    is_seen = torch.arange(choice.keys.shape[1], device=q.device) < choice.counts[:, None]
    seen = choice.keys.where(is_seen, choice.keys[:, :1]).long()
    sees = q.new_zeros(len(q), len(k), dtype=torch.bool).scatter_(1, seen, True)
    # With a mask, torch's fused kernels take no grouped heads. So each key head is a batch.
    q = q.unflatten(1, (k.shape[1], -1)).movedim(0, 2)
    k, v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    with attention_of_any_shape():
        attended = F.scaled_dot_product_attention(q, k, v, sees, scale=scale)
    return attended.flatten(0, 1).transpose(0, 1)


class _OnKernel(torch.autograd.Function):
    """The paged kernel has no backward, so that is torch's."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, choice: Choice, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, *choice)
        return attend_to_rows(q, padded(k), padded(v), choice, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *heads, keys, counts = ctx.saved_tensors
        with torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in heads)
            out = _masked(q, k, v, Choice(keys, counts), ctx.scale)
        return *torch.autograd.grad(out, (q, k, v), d_out), None, None
