"""Making a batch's drafts and verifying them, with no wait for the GPU."""

import torch
from torch import Tensor

from fp8lora.ops.attention import paged
from fp8lora.ops.backend import empty_aligned
from fp8lora.ops.elementwise.draw import draw
from fp8lora.rollout.drafting.drafter import Drafter

_COLDEST = 1e-4  # stands for a temperature of 0


class Chain:
    """Up to `rows` sequences, at addresses that a CUDA graph can hold. `cache` needs no step."""

    def __init__(self, drafter: Drafter, cache: paged.Paged, rows: int, longest: int) -> None:
        self._drafter, self._cache, head = drafter, cache, drafter.head
        self.tokens = head.new_zeros(rows, dtype=torch.int64)  # the latest of each sequence
        self._positions, self._seeds = torch.zeros_like(self.tokens), torch.zeros_like(self.tokens)
        self._states = head.new_zeros(rows, head.shape[1])
        self._temperatures = head.new_ones(rows, 1, dtype=torch.float32)
        self._key_counts = head.new_zeros(rows, dtype=torch.int32)
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=head.device)
        self._page_table = self._key_counts.new_zeros(rows, -(-longest // cache.keys.shape[1]))

    def start(
        self,
        features: Tensor,
        positions: Tensor,
        tokens: Tensor,
        seeds: Tensor,
        temperatures: Tensor,
        page_table: Tensor,
    ) -> None:
        """From the tokens at `positions`, at which the policy drew `tokens`. Other rows pad."""
        count = len(features)
        self._states[:count], self._positions[:count] = features, positions
        self.tokens[:count], self._seeds[:count] = tokens, seeds
        self._temperatures[:count, 0] = temperatures
        self._page_table[:count] = page_table[:count, : self._page_table.shape[1]]
        self._key_counts[:count] = positions + 1
        self._key_counts[count:].zero_()

    def extend(self, rows: int) -> None:
        """Replaces the first `rows` of `tokens` with their successors.

        Each is drawn with the noise that the policy will have there, so the two agree about as
        often as their distributions do.
        """
        drafter, key_counts = self._drafter, self._key_counts[:rows]
        states, tokens, positions = self._states[:rows], self.tokens[:rows], self._positions[:rows]
        step = paged.Step(self._page_table[:rows], self._query_starts[: rows + 1], key_counts, 1)

        def attend(q: Tensor) -> Tensor:
            return paged.attend(q, self._cache._replace(step=step), drafter.scale, drafter.window)

        state, short = drafter(states, tokens, drafter.tables(key_counts - 1), attend)
        temperatures = (self._temperatures[:rows] * drafter.logit_divisor).clamp_min(_COLDEST)
        short = (short - short.amax(-1, keepdim=True)) / temperatures
        # The noise goes by column, so each logit goes back to its token's.
        logits = empty_aligned(state, rows, len(drafter.head)).fill_(-torch.inf)
        logits.index_copy_(1, drafter.shortlist, short.to(logits.dtype))
        states.copy_(state)
        tokens.copy_(draw(logits, self._seeds[:rows], positions.add_(1), 1.0)[0])


def verify(drawn: Tensor, inputs: Tensor, starts: Tensor, most_rows: int) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens `[sequences, most_rows]`, and how many of them stand.

    Its rows begin at its place in `starts`. Their `inputs` are its last token and then its drafts,
    and at each the policy has `drawn` a token.
    """
    rows = starts[:-1, None] + torch.arange(most_rows, device=starts.device)
    is_own, rows = rows < starts[1:, None], rows.clamp_max(len(drawn) - 1)
    tokens = drawn[rows]
    agrees = (tokens[:, :-1] == inputs[rows[:, 1:]]) & is_own[:, 1:]
    return tokens, 1 + agrees.cumprod(1).sum(1, dtype=torch.int32)
