"""Finds stop strings in sampled tokens, however the model happened to split them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any


class StopStrings:
    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._tokenizer, self.strings = tokenizer, tuple(strings)
        # A token has at least one byte, and some tokenizers drop the first token's leading space.
        self.window = max(len(string.encode()) for string in strings) + 1

    def has_ended(self, ids: Sequence[int], new: int = 1) -> bool:
        """Whether any of the `new` last tokens completes one, given that no earlier token did."""
        return self._occur_in(ids[1 - new - self.window :])

    def end(self, ids: Sequence[int]) -> int | None:
        """How many of the tokens it takes to complete the first one, if there is one."""
        if not self._occur_in(ids):
            return None
        return bisect_left(range(len(ids)), True, key=lambda count: self._occur_in(ids[:count]))

    def _occur_in(self, ids: Sequence[int]) -> bool:
        text = self._tokenizer.decode(list(ids))
        return any(string in text for string in self.strings)


def stop_strings_of(
    tokenizer: Any, strings: Sequence[str], stop_token_ids: Sequence[int]
) -> StopStrings | None:
    """Leaves out those that spell a stop token, which ends a completion at no cost."""
    if strings and tokenizer is None:
        raise ValueError("stop_strings need a tokenizer: pass one as processing_class")
    spelled = {tokenizer.decode([token]) for token in stop_token_ids} if strings else set()
    others = [string for string in strings if string not in spelled]
    return StopStrings(tokenizer, others) if others else None
