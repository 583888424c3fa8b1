"""What layers ask of the KV cache, and how much of it they can fill. Nothing here imports vLLM."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

LARGEST_BLOCK = 128  # tokens
FREE_MEMORY_SHARE = 0.6
PREFILL_TOKENS = 8192


class AttentionShape(NamedTuple):
    """What one layer of a class of ours asks of vLLM's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    keys_from: int | None  # an earlier layer, whose keys and values it reads
    soft_cap: float | None = None
    cell_bytes: int | None = None  # for a token and head, in pages that are laid out by us


class Keys(NamedTuple):
    """A layer that keeps keys and values."""

    token_bytes: int
    window: int | None = None


class State(NamedTuple):
    """A recurrent layer, which keeps as much for a sequence of any length."""

    sequence_bytes: int
    is_cached: bool = False  # With prefix caching, a copy is kept at the last page's end.


def cache_budget(free: int, total: int, share_of_total: float | None) -> int:
    return int(FREE_MEMORY_SHARE * free if share_of_total is None else share_of_total * total)


def batched_tokens(length: int, count: int) -> int:
    """The most in one of the engine's steps."""
    return max(count, min(length * count, PREFILL_TOKENS))


def _pages(size: int, page: int) -> int:
    return -(-size // page)


def cache_bytes(
    layers: Sequence[Keys | State], length: int, count: int, step_tokens: int, block: int
) -> int:
    """For `count` sequences of `length` tokens, of which `step_tokens` are computed at a time.

    vLLM gives all layers pages of one size, which must hold a state, and hands them out to equally
    large groups of like layers. It keeps one group's page empty.
    """
    kinds = Counter(layers)
    widest = max((kind.token_bytes for kind in kinds if isinstance(kind, Keys)), default=1)
    state = max((kind.sequence_bytes for kind in kinds if isinstance(kind, State)), default=0)
    page = widest * (block * _pages(state, block * widest) or LARGEST_BLOCK)
    fewest, most = min(kinds.values()), max(kinds.values())
    group = most if most < 1.5 * fewest else fewest

    def pages_of(kind: Keys | State) -> int:
        if isinstance(kind, State):
            return count * (1 + kind.is_cached)
        tokens = page // kind.token_bytes
        whole = count * _pages(length, tokens)
        if kind.window is None:
            return whole
        # A window straddles one more page, and a step's keys are all kept until it ends.
        return count + min(whole, count * _pages(kind.window, tokens) + _pages(step_tokens, tokens))

    pages = sum(_pages(number, group) * pages_of(kind) for kind, number in kinds.items())
    return (pages + 1) * group * page
