"""Indexed attention over a sampler's pages, with the bits of the trainer's forward.

The pages have one more head. A token's key there is its raw one for the indexer, and its value is
the indexer's key of the block that would end at it. So no token's cell is ever written again.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.attention import paged
from fp8lora.ops.attention.choose_blocks import Blocks, Choice
from fp8lora.ops.attention.indexed import QUERIES, Indexer, as_pages
from fp8lora.ops.backend import is_capturing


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
        step, keys, values = self._cache.step, self._cache.keys, self._cache.values
        own = paged.Paged(keys[:, :, :-1], values[:, :, :-1], step)
        queries = self._indexer.queries(heads, self._angles[self._positions])
        if step.most_queries == 1 or is_capturing(q):
            return self._over_choice(q, queries, slice(None), own, scale)
        # Most of a prompt's tokens would pick every block, and can share their reading.
        out, beyond = paged.attend(q, own, scale), self._positions >= self._indexer.reach
        for tokens in filter(len, beyond.nonzero()[:, 0].split(QUERIES)):
            out[tokens] = self._over_choice(q, queries, tokens, own, scale)
        return out

    def _over_choice(
        self, q: Tensor, queries: Tensor, tokens: Tensor | slice, own: paged.Paged, scale: float
    ) -> Tensor:
        indexer, table, sequences = self._indexer, own.step.page_table, self._sequences[tokens]
        most = min(len(self._angles), table.shape[1] * self._size) // indexer.block
        blocks = Blocks(
            self._cache.values[:, :, -1, : queries.shape[2]], table, indexer.block, most
        )
        places, counts = indexer.choose(queries[tokens], sequences, self._positions[tokens], blocks)
        # Rows that are this far apart reach every token of every page.
        unit = math.gcd(*own.keys.stride()[:2])
        page_rows, token_rows = (stride // unit for stride in own.keys.stride()[:2])
        rows = (len(own.keys) - 1) * page_rows + (self._size - 1) * token_rows + 1
        k, v = (x.as_strided((rows, *x.shape[2:]), (unit, *x.stride()[2:])) for x in own[:2])
        pages, places = self._cells(sequences, places)
        choice = Choice(
            pages * page_rows + places * token_rows, counts * (self._slots[tokens] >= 0)
        )
        return paged.attend(q[tokens], as_pages(k, v, choice), scale)

    def _cells(self, sequences: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The pages of `places [sequences, n]`, and where in those they are."""
        pages = self._cache.step.page_table[sequences[:, None], places // self._size]
        return pages, places % self._size

    def _store(self, cache: Tensor, heads: Tensor, own: Tensor) -> None:
        own = F.pad(own, (0, heads.shape[2] - own.shape[2]))
        paged.store_rows(cache, torch.cat([heads, own], dim=1)[None], self._slots)
