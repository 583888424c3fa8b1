"""Attention over the blocks of keys that an indexer picks.

A query's choice and its result depend on its own sequence alone: the indexer's scores are exact,
and on Hopper each query is a sequence of the paged kernel, whose pages are the keys that it sees.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.attention import paged
from fp8lora.ops.attention.causal import has_kernel, padded
from fp8lora.ops.backend import attention_of_any_shape
from fp8lora.ops.elementwise.rotary import Rotary

QUERIES = 512  # at a time: each has a score for every head and block, and a mask over the keys
# Normed heads are rounded to multiples of its inverse. A score then fits in fp64's 53 bits, so its
# terms add up alike in any order.
_GRID = 2.0**16


class Choice(NamedTuple):
    """A query sees the first `counts` of its `keys`, which ascend. The rest repeat the first."""

    keys: Tensor  # [queries, most]
    counts: Tensor


class Indexer(NamedTuple):
    """A query sees its `budget` best among the whole blocks so far, and its own unfinished one.

    `tables` are `[rows, 2, turned]`: each row's cosines and sines.
    """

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

    def choose(self, queries: Tensor, keys: Tensor, positions: Tensor) -> Choice:
        """For `queries [sequences, n, heads, dim]` at `positions [sequences, n]`, among `keys
        [sequences, blocks, dim]`. Those of blocks that are not yet whole may hold anything."""
        products = queries.flatten(1, 2).double() @ keys.double().mT
        scores = products.relu_().unflatten(1, queries.shape[1:3]).sum(2).flatten(0, 1).float()
        own, numbers = positions.reshape(-1, 1), torch.arange(keys.shape[1], device=keys.device)
        whole = (own + 1) // self.block
        # Ties go to the earlier block. So, while there is room, the unfinished one comes next.
        ranked = scores.where(numbers < whole, -torch.inf).argsort(descending=True, stable=True)
        blocks = torch.cat([ranked[:, : self.budget].sort().values, whole], dim=1)
        places = blocks[..., None] * self.block + torch.arange(self.block, device=keys.device)
        places, counts = (
            places.flatten(1),
            own + 1 - (whole - self.budget).clamp(min=0) * self.block,
        )
        is_seen = torch.arange(places.shape[1], device=keys.device) < counts
        return Choice(places.where(is_seen, places[:, :1]).int(), counts[:, 0].int())

    def _turned(self, heads: Tensor, weight: Tensor, tables: Tensor) -> Tensor:
        cos, sin = tables.to(heads.dtype).transpose(0, 1).split(1)
        rotary = Rotary(heads.shape[1], cos, sin, weight.to(heads.dtype), eps=self.eps, offset=1.0)
        turned = rotary.forward(heads[None])[0][0]
        return ((turned.float() * _GRID).round() / _GRID).to(heads.dtype)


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
    pieces, end, (queries, keys) = [], len(k) - len(q), index
    for own, asking in zip(q.split(QUERIES), queries.split(QUERIES), strict=True):
        end += len(own)
        positions = torch.arange(end - len(own), end, device=q.device)
        choice = indexer.choose(asking[None], keys[None, : end // indexer.block], positions[None])
        pieces.append(attend(own, k[:end], v[:end], choice, scale))
    return torch.cat(pieces)


def _masked(q: Tensor, k: Tensor, v: Tensor, choice: Choice, scale: float) -> Tensor:
    sees = q.new_zeros(len(q), len(k), dtype=torch.bool).scatter_(1, choice.keys.long(), True)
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
