"""The keys and values that transformers computed for an episode, kept from one turn to its next."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


@dataclass
class Past:
    ids: list[int] = field(default_factory=list)
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # [heads, len(ids), width]

    def usable_for(self, prompt: list[int]) -> int:
        """How many of its tokens need not be computed. The last always must, for its logits."""
        count = min(len(self.ids), len(prompt) - 1)
        return count if prompt[:count] == self.ids[:count] else 0

    def keep(self, ids: list[int], cache: DynamicCache, row: int, first_column: int) -> None:
        part = row, slice(None), slice(first_column, first_column + len(ids))
        layers: list[Any] = cache.layers
        self.ids, self.layers = ids, [(layer.keys[part], layer.values[part]) for layer in layers]


def is_plain(cache: Any) -> bool:
    """Whether it has every token's keys and values and nothing else, so its rows can be moved."""
    return type(cache) is DynamicCache and all(type(each) is DynamicLayer for each in cache.layers)


def drops_only_old_keys(config: Any) -> bool:
    """Whether the model's own cache would be plain but for windows, which its masks also apply."""
    windows = DynamicSlidingWindowLayer
    with suppress(KeyError):  # It has a kind of layer, and so a cache, of its own.
        return {*map(type, DynamicCache(config=config).layers)} - {DynamicLayer} == {windows}
    return False


def cache_of(pasts: Sequence[Past], prompts: Sequence[list[int]]) -> DynamicCache | None:
    """The first columns of the prompts, padded on the left, as far as every row has them."""
    width = max(map(len, prompts))
    new = max(len(ids) - past.usable_for(ids) for past, ids in zip(pasts, prompts, strict=True))
    if new == width:
        return None
    lengths = [len(ids) - new for ids in prompts]

    def padded(layer: int, side: int) -> Tensor:
        like = pasts[lengths.index(width - new)].layers[layer][side]
        batch = like.new_zeros(len(pasts), len(like), width - new, like.shape[-1])
        for row, (past, length) in enumerate(zip(pasts, lengths, strict=True)):
            if length > 0:
                batch[row, :, -length:] = past.layers[layer][side][:, :length]
        return batch

    cache = DynamicCache()
    for layer in range(max(len(past.layers) for past in pasts)):
        cache.update(padded(layer, 0), padded(layer, 1), layer)
    for past in pasts:
        past.ids, past.layers = [], []  # They hold on to the whole of an earlier batch's cache.
    return cache
