"""Indexed attention over a sampler's pages, with the bits of the trainer's forward.

The pages have one more head. A token's key there is its raw one for the indexer, and its value is
the indexer's key of the block that would end at it. So no token's cell is ever written again.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.attention import paged
from fp8lora.ops.attention.indexed import QUERIES, Choice, Indexer, attend_to_rows

_KEYS = 2**18  # of the indexer's that are scored at a time, in fp64


class IndexedPages:
    """One layer in one step. A CUDA graph can hold it. `angles` are the rotary tables of all
    positions, `[2, positions, turned]`."""

    def __init__(self, indexer: Indexer, cache: paged.Paged, slots: Tensor, angles: Tensor) -> None:
        self._indexer, self._cache, self._slots = indexer, cache, slots
        self._angles = angles.transpose(0, 1)
        starts, self._size = cache.step.query_starts, cache.keys.shape[1]
        self._sequences, offsets = paged.owners(starts[:-1], len(slots))
        firsts = cache.step.key_counts - starts.diff()
        self._positions = (firsts[self._sequences] + offsets).where(slots >= 0, 0)

    def store(self, k: Tensor, v: Tensor, raw: Tensor) -> None:
        """Each is `[tokens, heads, dim]`. `raw` is the indexer's one head."""
        cache, dim, block = self._cache, raw.shape[2], self._indexer.block
        self._store(cache.keys, k, raw)
        back = torch.arange(1 - block, 1, device=k.device)
        places = (self._positions[:, None] + back).clamp(min=0)
        blocks = cache.keys[:, :, -1, :dim][self._cells(self._sequences, places)]
        keys = self._indexer.keys(blocks, self._angles[places[:, 0]])
        self._store(cache.values, v, keys[:, None])

    def attend(self, q: Tensor, heads: Tensor, scale: float) -> Tensor:
        """`heads` are the indexer's queries, as they were projected. Padding gets zeros."""
        indexer, step, angles = self._indexer, self._cache.step, self._angles
        keys, values = self._cache.keys[:, :, :-1], self._cache.values[:, :, :-1]
        if step.most_queries == 1 or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
            out = torch.empty_like(q)
            longest = min(len(angles), step.page_table.shape[1] * self._size)
            groups = _apart(torch.arange(len(q), device=q.device), longest // indexer.block)
        else:  # Most of a prompt's tokens would pick every block, and can share their reading.
            out = paged.attend(q, paged.Paged(keys, values, step), scale)
            groups = self._out_of_reach()
        queries, is_real = indexer.queries(heads, angles[self._positions]), self._slots >= 0
        # Rows that are this far apart reach every token of every page.
        unit = math.gcd(*keys.stride()[:2])
        page_rows, token_rows = (stride // unit for stride in keys.stride()[:2])
        shape = (len(keys) - 1) * page_rows + (self._size - 1) * token_rows + 1, *keys.shape[2:]
        k, v = (x.as_strided(shape, (unit, *x.stride()[2:])) for x in (keys, values))
        for tokens, blocks in groups:
            ends = (torch.arange(blocks, device=q.device)[None] + 1) * indexer.block - 1
            cells = self._cells(self._sequences[tokens[:, 0]], ends)
            index_keys = self._cache.values[:, :, -1, : heads.shape[2]][cells]
            places, counts = indexer.choose(queries[tokens], index_keys, self._positions[tokens])
            pages, places = self._cells(self._sequences[own := tokens.flatten()], places)
            choice = Choice(pages * page_rows + places * token_rows, counts * is_real[own])
            out[own] = attend_to_rows(q[own], k, v, choice, scale)
        return out

    def _out_of_reach(self) -> Iterator[tuple[Tensor, int]]:
        """As `_apart`, for the sequences that need the indexer. It waits for the device."""
        step, block, device = self._cache.step, self._indexer.block, self._slots.device
        spans = zip(pairwise(step.query_starts.tolist()), step.key_counts.tolist(), strict=False)
        long = [(start, end, count) for (start, end), count in spans if count > self._indexer.reach]
        if alone := [start for start, end, _ in long if end - start == 1]:
            longest = max(count for *_, count in long)
            yield from _apart(torch.tensor(alone, device=device), longest // block)
        for start, end, count in long:
            if end - start > 1:
                for tokens in torch.arange(start, end, device=device).split(QUERIES):
                    yield tokens[None], count // block

    def _cells(self, sequences: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The pages of `places [sequences, n]`, and where in those they are."""
        pages = self._cache.step.page_table[sequences[:, None], places // self._size]
        return pages, places % self._size

    def _store(self, cache: Tensor, heads: Tensor, own: Tensor) -> None:
        own = F.pad(own, (0, heads.shape[2] - own.shape[2]))
        paged.store_rows(cache, torch.cat([heads, own], dim=1)[None], self._slots)


def _apart(tokens: Tensor, blocks: int) -> Iterator[tuple[Tensor, int]]:
    """Groups of `[sequences, n]` tokens, here with n = 1, and how many blocks to score for them."""
    return ((own, blocks) for own in tokens[:, None].split(max(1, _KEYS // blocks)))
