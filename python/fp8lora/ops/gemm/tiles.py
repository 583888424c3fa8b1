"""Chooses a GEMM's tile from its shape. Every tile gives the same bits."""

import functools
from typing import NamedTuple

from fp8lora.ops.checks import ceil_div

NARROW_TOKENS = 16, 32, 64
LONG_TOKENS = 96, 128, 192  # narrow too, for row-scaled FP8: steps with drafts, and large batches
_LONG_ALLOWANCE = 1.25  # It may load so much more than a wide tile, which cannot start as early.
_NARROW_FEATURES, _WIDE_FEATURES = 64, 128
_STAGE_DEPTH = 128
_BYTES_IN_FLIGHT = 2**21  # keep device memory busy for one round trip


class Tile(NamedTuple):
    tokens: int
    multicast: int  # thread blocks that share one load of the activations: 1 or 2
    stages_per_poll: int = 0  # of the weight, loaded ahead while the GEMM waits for a signal
    is_long: bool = False


@functools.lru_cache(maxsize=4096)
def choose_tile(
    tokens: int, features: int, fp8: bool, row_scaled: bool, backward: bool, multiprocessors: int
) -> Tile:
    def waves(tile_tokens: int, tile_features: int = _WIDE_FEATURES) -> int:
        tiles = ceil_div(features, tile_features) * ceil_div(tokens, tile_tokens)
        return ceil_div(tiles, multiprocessors)

    def rows_loaded(tile_tokens: int, tile_features: int = _NARROW_FEATURES) -> int:
        """By one multiprocessor, whose own bandwidth is the limit while tokens are few."""
        return waves(tile_tokens, tile_features) * (tile_features + tile_tokens * (1 if fp8 else 2))

    sizes, allowance = list(NARROW_TOKENS), 1.0
    if fp8 and row_scaled and sizes[-1] < tokens <= 2 * LONG_TOKENS[-1]:
        sizes, allowance = [*sizes, *LONG_TOKENS], _LONG_ALLOWANCE
    size = min(sizes, key=lambda size: (rows_loaded(size), ceil_div(tokens, size)))
    if features // _NARROW_FEATURES > multiprocessors // 3:  # enough to draw the whole bandwidth
        size = next((whole for whole in sizes if tokens <= whole <= 128), size)
    is_cheaper = rows_loaded(size) < allowance * rows_loaded(128, _WIDE_FEATURES)
    if not backward and (tokens <= size or is_cheaper):
        rows = min(features, _NARROW_FEATURES * multiprocessors)
        return Tile(size, 1, ceil_div(_BYTES_IN_FLIGHT, rows * _STAGE_DEPTH), size in LONG_TOKENS)

    # A half-size tile loads the same weights, and in bf16 converts them too: measured shares.
    half_tile_time = 0.58 if fp8 else 0.72
    size = 128 if half_tile_time * waves(128) < waves(256) else 256
    return _wide_tile(size, features)


@functools.lru_cache(maxsize=4096)
def choose_grouped_tile(rows: int, experts: int, features: int, backward: bool) -> Tile:
    """Only the device knows each expert's rows, so this goes by their mean."""
    mean = ceil_div(rows, experts)
    # Routing is uneven, and an expert that overflows a narrow tile has its weight read twice.
    if not backward and (size := next((s for s in NARROW_TOKENS if 4 * mean <= s), None)):
        return Tile(size, 1)
    # The largest tile shrinks to fit an expert, but keeps its shallower ring of stages.
    size = 256 if mean >= 512 else 128
    return _wide_tile(size, features)


def _wide_tile(tokens: int, features: int) -> Tile:
    return Tile(tokens, 2 if ceil_div(features, _WIDE_FEATURES) % 2 == 0 else 1)
