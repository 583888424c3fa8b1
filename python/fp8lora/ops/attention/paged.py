"""Attention over a sampler's paged cache, with the bits of the trainer's forward."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.attention import causal
from fp8lora.ops.attention.segments import TILE_ROWS
from fp8lora.ops.backend import multiprocessors, packed

# As in `csrc/attention/params.h`.
SPAN = 512
_BLOCK_ROWS, _PIECE_QUERIES = 64, 16
_PIECE_FIELDS, _TILE_FIELDS, _COUNT_FIELDS = 4 + 4 * _PIECE_QUERIES, 4, 4

_CROWD = 1.5  # pieces to a multiprocessor, from which cutting short sequences gains nothing


class _Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    window: int


class _Plan(NamedTuple):
    """The lists of a step's work, and the scratch in which its spans meet."""

    counts: Tensor
    pieces: Tensor
    tiles: Tensor
    arrivals: Tensor
    sums: Tensor
    totals: Tensor
    folded: Tensor | None


class Step:
    """One step's sequences, for all the layers that share a page table. Make one for each step.

    A sequence's queries are those of its last keys. One with no keys is padding, as are the tokens
    after the last sequence. Sequences that have a page in common must agree on all earlier keys,
    unless `shares_spans` is off. Beside a prompt, those with up to `drafts + 1` queries decode.
    """

    def __init__(
        self,
        page_table: Tensor,
        query_starts: Tensor,
        key_counts: Tensor,
        most_queries: int,
        shares_spans: bool = True,
        drafts: int = 0,
    ) -> None:
        self.page_table = page_table  # [sequences, pages]
        self.query_starts = query_starts  # [sequences + 1]
        self.key_counts = key_counts  # [sequences]
        self.most_queries, self._shares_spans, self._drafts = most_queries, shares_spans, drafts
        self._plans: dict[_Shape, _Plan] = {}

    def plan(self, q: Tensor, shape: _Shape) -> _Plan:
        if shape not in self._plans:
            self._plans[shape] = self._new_plan(q, shape)
        return self._plans[shape]

    def _new_plan(self, q: Tensor, shape: _Shape) -> _Plan:
        """Its sizes are bounds that hold for any lengths, so a CUDA graph can replay it."""
        sequences, table = len(self.key_counts), self.page_table
        piece_queries = min(_PIECE_QUERIES, _BLOCK_ROWS * shape.kv_heads // shape.heads)
        all_decode = self.most_queries <= piece_queries
        few = self.most_queries if all_decode else min(1 + self._drafts, piece_queries)
        piece_queries = piece_queries if self._shares_spans else few  # room for one sequence
        longest = min(table.shape[1] * shape.page_size, shape.window + few + SPAN)
        spans, slots = -(-longest // SPAN), sequences * few
        tiles = 0 if all_decode else len(q) // TILE_ROWS + sequences
        dim = min(shape.dim, causal.WIDEST_SUMS)
        heads = shape.heads * shape.dim // dim

        zeros = table.new_zeros(_COUNT_FIELDS + slots * heads)
        counts, arrivals = zeros[:_COUNT_FIELDS], zeros[_COUNT_FIELDS:]
        pieces = table.new_empty(sequences * spans, _PIECE_FIELDS)
        lists = counts, pieces, table.new_empty(tiles, _TILE_FIELDS)
        inputs = table, self.query_starts, self.key_counts, shape.page_size, shape.window
        fills_gpu = sequences * shape.kv_heads >= _CROWD * multiprocessors(q.device)
        torch.ops._fp8lora.plan_attention.default(*inputs, few, piece_queries, fills_gpu, *lists)
        sums, totals = (
            q.new_empty(slots, heads, spans, width, dtype=torch.float32) for width in (dim, 2)
        )
        return _Plan(*lists, arrivals, sums, totals, causal.room_to_fold(q) if tiles else None)


class Paged(NamedTuple):
    keys: Tensor  # [pages, page_size, heads, padded dim]
    values: Tensor
    step: Step
    scales: Tensor | None = None  # of an FP8 cache: [pages, page_size, heads, 2]


def owners(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each of a step's tokens' sequence, and its place among that one's rows. `starts` has each
    sequence's first row. Padding counts as more rows of the last."""
    rows = torch.arange(tokens, dtype=starts.dtype, device=starts.device)
    sequences = torch.searchsorted(starts.contiguous(), rows, right=True) - 1
    return sequences, rows - starts[sequences]


def store_rows(cache: Tensor, heads: Tensor, slots: Tensor) -> None:
    """A CUDA graph cannot pick out the real tokens, so padding repeats the write of one of them."""
    rows = F.pad(heads.flatten(0, 1), (0, cache.shape[3] - heads.shape[3]))
    slots = slots[: len(rows)]
    sources = torch.where(slots >= 0, torch.arange(len(rows), device=slots.device), slots.argmax())
    slots = slots[sources]
    places = slots // cache.shape[1], slots % cache.shape[1]
    cache[places] = torch.where(slots[:, None, None] >= 0, rows[sources], cache[places])


def attend(q: Tensor, cache: Paged, scale: float, window: int | None = None) -> Tensor:
    """For `q [tokens, heads, dim]`, however sequences are batched and cut into steps.

    A query sees its last `window` keys, itself included. Padding gets zeros.
    """
    if not causal.has_kernel(q, dim := q.shape[2]):
        return reference(q, cache, scale, window)
    out = torch.empty_like(q := packed(causal.padded(q)))
    launch(q, cache, scale, window, out)
    return causal.unpadded(out, dim)


def launch(
    q: Tensor,
    cache: Paged,
    scale: float,
    window: int | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    """On padded heads. `lse` is as for `Decode` in `csrc/attention/params.h`."""
    keys, values, step, scales = cache
    _, page_size, kv_heads, _ = keys.shape
    shape = _Shape(q.shape[1], kv_heads, q.shape[2], page_size, window or causal.NO_WINDOW)
    plan, pages = step.plan(q, shape), (keys, values, scales, step.page_table)
    torch.ops._fp8lora.paged_attention.default(
        q.flatten(1), *pages, scale, shape.window, *plan, out.flatten(1), lse
    )


def reference(q: Tensor, cache: Paged, scale: float, window: int | None = None) -> Tensor:
    """No key before a window is read: its page may have been freed."""
    outputs, step, page_size = torch.zeros_like(q), cache.step, cache.keys.shape[1]
    ranges = pairwise(step.query_starts.tolist())
    for pages, count, (start, end) in zip(step.page_table, step.key_counts, ranges, strict=False):
        if count and end > start:
            first = max(0, count - (end - start) - window + 1) if window else 0
            places = torch.arange(first, count, device=q.device)
            cells = pages[places // page_size], places % page_size
            k, v = cache.keys[cells], cache.values[cells]
            if cache.scales is not None:
                k_scale, v_scale = cache.scales[cells].split(1, dim=2)
                k, v = k.float() * k_scale, v.float() * v_scale
            k, v = (x[..., : q.shape[2]].to(q.dtype) for x in (k, v))
            outputs[start:end] = causal.sequence_reference(q[start:end], k, v, scale, window)
    return outputs
