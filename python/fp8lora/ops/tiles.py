"""Chooses a GEMM's tile from its shape. Every tile is 128 features wide."""

import functools
from typing import NamedTuple

from .checks import ceil_div

TILE_FEATURES = 128
DECODE_TOKENS = 256


class Tile(NamedTuple):
    tokens: int
    splits: int  # thread blocks that share one tile's reduction; 0 picks the persistent kernel
    multicast: int  # thread blocks that share one load of the activations: 1 or 2


def _splits(feature_tiles: int, depth: int, multiprocessors: int) -> int:
    """Enough to keep the memory system busy. Independent of the batch, so the sum's order is."""
    splits = 1
    while splits < 4 and 2 * splits * feature_tiles <= multiprocessors and depth >= 1024 * splits:
        splits *= 2
    return splits


@functools.lru_cache(maxsize=4096)
def choose_tile(tokens: int, features: int, depth: int, multiprocessors: int) -> Tile:
    feature_tiles = ceil_div(features, TILE_FEATURES)
    multicast = 2 if feature_tiles % 2 == 0 else 1
    if tokens <= DECODE_TOKENS:
        splits = _splits(feature_tiles, depth, multiprocessors)
        if tokens <= 64:
            return Tile(16 if tokens <= 16 else 64, splits, 1)
        if splits > 1:
            return Tile(128, splits, 1)

    def waves(tile_tokens: int) -> int:
        return ceil_div(feature_tiles * ceil_div(tokens, tile_tokens), multiprocessors)

    # A half-size tile loads more for each multiply, so it takes over half the time.
    return Tile(128 if 0.58 * waves(128) < waves(256) else 256, 0, multicast)
