"""Spares vLLM's scheduler most of its work on a sequence that is decoding.

At every step it asks each group of layers for new pages, for pages to free and for pages to cache.
With a hybrid's four groups, or a large batch, that takes the host longer than the step takes the
GPU. Yet the answers change only near the edge of a page.
"""

import math
from typing import Any


class MidPageShortcut:
    """Wraps the scheduler's `kv_cache_manager`."""

    def __init__(self, scheduler: Any) -> None:
        self._stock = stock = scheduler.kv_cache_manager
        self._page = math.gcd(*stock.coordinator.group_block_sizes)
        # A step settles a token and its drafts, and a state is freed one token after its page ends.
        self._lag = 2 + scheduler.num_spec_tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def allocate_slots(self, request: Any, new: int, *more: Any, **options: Any) -> Any:
        end = request.num_computed_tokens + new + options.get("num_lookahead_tokens", 0)
        if self._stays_in_its_page(request, end):
            return self._stock.empty_kv_cache_blocks
        return self._stock.allocate_slots(request, new, *more, **options)

    def cache_blocks(self, request: Any, settled: int) -> None:
        if not self._stays_in_its_page(request, settled):
            self._stock.cache_blocks(request, settled)

    def _stays_in_its_page(self, request: Any, end: int) -> bool:
        start = request.num_computed_tokens - request.num_in_flight_tokens - self._lag
        is_decoding = start > request.num_prompt_tokens and not request.is_prefill_chunk
        return is_decoding and start // self._page == end // self._page
