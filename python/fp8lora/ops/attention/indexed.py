"""Attention over the blocks of keys that an indexer picks.

A query's choice and its result depend on its own sequence alone. On Hopper each query is a sequence
of the paged kernel, whose pages are the keys that it sees.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.attention import paged
from fp8lora.ops.attention.causal import (
    WIDEST_SUMS,
    Attended,
    attention,
    has_kernel,
    launch_backward,
    padded,
    unpadded,
)
from fp8lora.ops.attention.choose_blocks import Blocks, Choice, choose_blocks
from fp8lora.ops.attention.prefix import Prefix
from fp8lora.ops.attention.segments import TILE_ROWS, Segments
from fp8lora.ops.backend import attention_of_any_shape, packed
from fp8lora.ops.elementwise.rotary import Rotary

QUERIES = 512  # at a time: each has a score for every block, and sums for each of its spans
_MASKED_QUERIES = 2048  # at a time in the backward: each has a byte for every key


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


def as_pages(k: Tensor, v: Tensor, choice: Choice) -> paged.Paged:
    """For `paged.attend`. The choice is among the rows of `k` and `v [rows, heads, dim]`."""
    starts = torch.arange(len(choice.counts) + 1, dtype=torch.int32, device=k.device)
    step = paged.Step(choice.keys, starts, choice.counts, 1, shares_spans=False)
    return paged.Paged(k[:, None], v[:, None], step)


def sequence_attention(
    q: Tensor, k: Tensor, v: Tensor, indexer: Indexer, index: Sequence[Tensor], scale: float
) -> Tensor:
    """`[tokens, heads, dim]` in and out. The queries are those of the last keys. `index` is the
    indexer's queries and keys."""
    earlier, near, pieces = len(k) - len(q), min(len(k), indexer.reach), []
    if earlier < near:  # These see every key. Zeros stand for the queries before them.
        filled = F.pad(q[: near - earlier], (0, 0, 0, 0, earlier, 0))
        segments = Segments.rows(1, near, q.device)
        pieces.append(attention(filled, k[:near], v[:near], segments, scale)[earlier:])
    if far := len(k) - max(earlier, near):
        choice = _choose(indexer, index[0][-far:], index[1], len(k))
        if has_kernel(q, dim := q.shape[2]):
            pieces.append(
                unpadded(_OnKernel.apply(*map(padded, (q[-far:], k, v)), choice, scale), dim)
            )
        else:
            pieces.append(reference(q[-far:], k, v, choice, scale))
    return torch.cat(pieces)


def _runs(queries: int, keys: int, size: int) -> Iterator[tuple[slice, int]]:
    """Of the queries, each with the number of keys up to its last."""
    for first in range(0, queries, size):
        yield slice(first, first + size), keys - max(0, queries - first - size)


def _choose(indexer: Indexer, queries: Tensor, block_keys: Tensor, keys: int) -> Choice:
    positions = torch.arange(keys - len(queries), keys, device=queries.device)
    blocks, sequences, choices = Blocks.of_one_sequence(block_keys), positions * 0, []
    for own, end in _runs(len(queries), keys, QUERIES):
        so_far = blocks._replace(most=end // indexer.block)
        choices.append(indexer.choose(queries[own], sequences[own], positions[own], so_far))
    return Choice._make(map(torch.cat, zip(*choices, strict=True)))


def _mask(choice: Choice, keys: int, spare: int = 0) -> Tensor:
    """`[queries + spare, keys + spare]`: what each query sees."""
    queries, width = choice.keys.shape
    is_seen = torch.arange(width, device=choice.keys.device) < choice.counts[:, None]
    seen = choice.keys.where(is_seen, choice.keys[:, :1]).long()
    return is_seen.new_zeros(queries + spare, keys + spare).scatter_(1, seen, True)


def reference(q: Tensor, k: Tensor, v: Tensor, choice: Choice, scale: float) -> Tensor:
    # With a mask, torch's fused kernels take no grouped heads. So each key head is a batch.
    runs, pieces = _runs(len(q), len(k), QUERIES), []
    q = q.unflatten(1, (k.shape[1], -1)).movedim(0, 2)
    k, v = (x.transpose(0, 1)[:, None] for x in (k, v))
    for own, end in runs:
        keys, values = (x[:, :, :end].expand(-1, q.shape[1], -1, -1) for x in (k, v))
        mask = _mask(choice.of_queries(own), end)
        with attention_of_any_shape():
            found = F.scaled_dot_product_attention(q[:, :, own], keys, values, mask, scale=scale)
        pieces.append(found.flatten(0, 1).transpose(0, 1))
    return torch.cat(pieces)


class _OnKernel(torch.autograd.Function):
    """The backward is the dense one, under a mask: neighbouring queries pick most blocks between
    them, and it reads each once for many."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, choice: Choice, scale: float) -> Tensor:
        q, out, parts = packed(q), q.new_empty(q.shape), -(-q.shape[2] // WIDEST_SUMS)
        lse = q.new_empty(*q.shape[:2], parts, dtype=torch.float32)
        for own, _ in _runs(len(q), len(k), QUERIES):
            pages = as_pages(k, v, choice.of_queries(own))
            paged.launch(q[own], pages, scale, None, out[own], lse[own])
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, out, lse[..., 0], *choice)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *choice = ctx.saved_tensors
        dq, (dk, dv) = torch.empty_like(q), k.new_zeros(2, *k.shape, dtype=torch.float32)
        for own, end in _runs(len(q), len(k), _MASKED_QUERIES):
            saved = Attended(q[own], k[:end], v[:end], out[own], lse[own].t().contiguous())
            earlier = Prefix(end - len(saved.q))
            segments = Segments([len(saved.q)], [None], q.device, after=earlier)
            mask = _mask(Choice(*choice).of_queries(own), end, TILE_ROWS)
            dq[own], *parts = launch_backward(d_out[own], saved, segments, ctx.scale, mask=mask)
            dk[:end] += parts[0]
            dv[:end] += parts[1]
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None
