"""How a row of tokens divides into sequences that may share their beginnings."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from fp8lora.ops.attention.prefix import Prefix
from fp8lora.ops.transfer import to_device

T = TypeVar("T")

TILE_ROWS = 128  # as `kTileRows` in `csrc/attention/params.h`


class Gather(NamedTuple):
    """For `sum_rows`: result i is the sum of `rows[offsets[i] : offsets[i + 1]]`, or `rows[i]`."""

    rows: Tensor
    offsets: Tensor | None = None


class Taps(NamedTuple):
    """Which tokens a causal convolution joins, and the same inverted."""

    sources: Tensor  # [tokens, taps]: the token that each tap reads, or -1; the last is itself
    readers: Tensor
    offsets: Tensor  # those who read token t through tap j start at `offsets[t * taps + j]`


class Segments:
    """Runs of tokens, one after another. Each continues its parent, an earlier one, if it has one.

    A segment's queries are its own tokens. Its keys are its ancestors' tokens, then its own. With
    the keys gathered so, this is ordinary causal attention with fewer queries than keys.

    Those with no parent continue the prefix `after`, if there is one, whose keys and values then
    come before the row's own. A row that `makes` a prefix leaves its keys and values there.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        parents: Sequence[int | None],
        device: torch.device,
        *,
        after: Prefix | None = None,
        makes: Prefix | None = None,
    ) -> None:
        self.device, self.after, self.makes = device, after, makes
        self.query_counts, self.parents = list(lengths), list(parents)
        self._query_starts = np.cumsum([0, *lengths])
        self._keys: list[np.ndarray] = []
        self._made: dict[Hashable, Any] = {}
        prefix = np.arange(after.length if after else 0)
        for index, (length, parent) in enumerate(zip(lengths, parents, strict=True)):
            if length < 1 or not (parent is None or 0 <= parent < index):
                raise ValueError(
                    f"segment {index} has {length} tokens and parent {parent}: it needs at least "
                    "one token, and a parent must come before it"
                )
            own = len(prefix) + np.arange(*self._query_starts[index : index + 2])
            earlier = prefix if parent is None else self._keys[parent]
            self._keys.append(np.concatenate([earlier, own]))
        self.key_counts = [len(keys) for keys in self._keys]
        self._key_starts = np.cumsum([0, *self.key_counts])
        self.shares_keys = self.key_counts != self.query_counts
        self.most_queries, self.most_keys = max(self.query_counts), max(self.key_counts)

    @classmethod
    def rows(cls, batch: int, length: int, device: torch.device) -> Self:
        """A `[batch, length]` input, flattened."""
        return cls([length] * batch, [None] * batch, device)

    def once(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, for all of a pass's layers. A cache elsewhere would outlast the
        pass, and keep its prefix alive."""
        if (key := (make, arguments)) not in self._made:
            self._made[key] = make(self, *arguments)
        return self._made[key]

    def behind(self, tokens: int) -> "Segments":
        """The same, with so many of the prefix's last tokens at the start of the row."""
        return self.once(Segments._behind, tokens)

    def _behind(self, tokens: int) -> "Segments":
        parents = [0 if parent is None else parent + 1 for parent in self.parents]
        return Segments([tokens, *self.query_counts], [None, *parents], self.device)

    def recur(self, layer: Hashable, run: Callable[[Tensor | None], tuple[Tensor, Any]]) -> Tensor:
        """`run` takes a layer's state after the prefix, if the row has one, and returns its result.

        If the row makes a prefix, the second thing that it returns is the state at its end.
        """
        result, end = run(self.after.states[layer] if self.after else None)
        return self.makes.keep_state(layer, end, result) if self.makes else result

    def with_earlier(self, layer: Hashable, x: Tensor, count: int | None = None) -> Tensor:
        """`x [tokens, ...]` after the prefix's rows of the same, or after the last `count`."""

        def join(earlier: Tensor | None) -> tuple[Tensor, Tensor]:
            return x if earlier is None else torch.cat([earlier, x]), x[-count:] if count else x

        return self.recur(layer, join)

    def tokens_of(self, segment: int) -> np.ndarray:
        """Its sequence's places in the row, up to its own last. A prefix's are negative."""
        return self._keys[segment] - (self.after.length if self.after else 0)

    def positions(self) -> np.ndarray:
        """Each token's place in its own sequence."""
        counts = zip(self.query_counts, self.key_counts, strict=True)
        return np.concatenate([np.arange(keys - queries, keys) for queries, keys in counts])

    @cached_property
    def generations(self) -> list[list[int]]:
        """The segments that have no parent, then their children, and so on."""
        depths: list[int] = []
        members = defaultdict(list)
        for index, parent in enumerate(self.parents):
            depths.append(0 if parent is None else depths[parent] + 1)
            members[depths[-1]].append(index)
        return list(members.values())

    def _table(self, values: np.ndarray) -> Tensor:
        with torch.inference_mode(False):  # it is kept, and may be saved for a backward later
            return to_device(values, self.device, torch.int32)

    @cached_property
    def query_starts(self) -> Tensor:
        return self._table(self._query_starts)

    @cached_property
    def key_starts(self) -> Tensor:
        return self._table(self._key_starts)

    @cached_property
    def keys_from_tokens(self) -> Gather:
        return Gather(self._table(np.concatenate(self._keys)))

    @property
    def sequences(self) -> Sequence[Tensor]:
        """Each segment's keys, as places among the prefix's tokens and then the row's."""
        return self.keys_from_tokens.rows.split(self.key_counts)

    @cached_property
    def tokens_from_keys(self) -> Gather:
        tokens = np.concatenate(self._keys)
        offsets = np.cumsum(np.r_[0, np.bincount(tokens)])
        return Gather(self._table(np.argsort(tokens, kind="stable")), self._table(offsets))

    def taps(self, count: int) -> Taps:
        """For a causal convolution over `count` tokens."""
        return self.once(Segments._taps, count)

    def _taps(self, count: int) -> Taps:
        tokens = self._query_starts[-1]
        previous = np.r_[np.arange(tokens) - 1, -1]  # nothing comes before -1 either
        firsts = [-1 if p is None else self._query_starts[p + 1] - 1 for p in self.parents]
        previous[self._query_starts[:-1]] = firsts
        columns = [np.arange(tokens)]
        while len(columns) < count:
            columns.insert(0, previous[columns[0]])
        sources = np.stack(columns, axis=1)
        readers, taps = np.nonzero(sources >= 0)
        places = sources[readers, taps] * count + taps
        offsets = np.cumsum(np.r_[0, np.bincount(places, minlength=sources.size)])
        tables = sources, readers[np.argsort(places, kind="stable")], offsets
        return Taps(*map(self._table, tables))

    @cached_property
    def query_tiles(self) -> Tensor:
        first, end, key_first, key_end = tiles = _tiles(self._query_starts, self._key_starts)
        later_queries = np.maximum(end - first - TILE_ROWS, 0)
        return self._largest_first(tiles, key_end - key_first - later_queries)

    @cached_property
    def key_tiles(self) -> Tensor:
        first, end, query_first, query_end = tiles = _tiles(self._key_starts, self._query_starts)
        return self._largest_first(tiles, np.minimum(end - first, query_end - query_first))

    def _largest_first(self, tiles: np.ndarray, rows_met: np.ndarray) -> Tensor:
        return self._table(np.ascontiguousarray(tiles.T[np.argsort(-rows_met, kind="stable")]))


def _tiles(starts: np.ndarray, other_starts: np.ndarray) -> np.ndarray:
    """`[4, tiles]`: the fields of `Tile` in `csrc/attention/params.h`."""
    firsts = [np.arange(start, end, TILE_ROWS) for start, end in pairwise(starts)]
    owners = np.repeat(np.arange(len(firsts)), [len(first) for first in firsts])
    ranges = starts[owners + 1], other_starts[owners], other_starts[owners + 1]
    return np.stack([np.concatenate(firsts), *ranges])
