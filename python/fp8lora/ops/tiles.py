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


def _splits(tiles: int, depth: int, multiprocessors: int) -> int:
    """Enough to keep the memory system busy, in one wave of thread blocks.

    Clusters of four do not tile the chip's groups of multiprocessors, and were slower than three.
    """
    return max(1, min(3, multiprocessors // tiles, depth // 512))


@functools.lru_cache(maxsize=4096)
def choose_tile(tokens: int, features: int, depth: int, fp8: bool, multiprocessors: int) -> Tile:
    feature_tiles = ceil_div(features, TILE_FEATURES)
    if tokens <= DECODE_TOKENS:
        # The same for any batch of up to 128 tokens, and so is the order of a token's sum.
        splits = _splits(feature_tiles * ceil_div(tokens, 128), depth, multiprocessors)
        if tokens <= 64:
            return Tile(16 if tokens <= 16 else 64, splits, 1)
        if splits > 1:
            return Tile(128, splits, 1)

    def waves(tile_tokens: int) -> int:
        return ceil_div(feature_tiles * ceil_div(tokens, tile_tokens), multiprocessors)

    # A half-size tile loads the same weights, and in bf16 converts them too: measured shares.
    half_tile_time = 0.58 if fp8 else 0.72
    size = 128 if half_tile_time * waves(128) < waves(256) else 256
    return Tile(size, 0, 2 if feature_tiles % 2 == 0 else 1)
