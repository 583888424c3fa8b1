"""Making a batch's drafts and verifying them, with no wait for the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.attention import paged
from fp8lora.ops.backend import empty_aligned
from fp8lora.ops.elementwise.draw import draw
from fp8lora.rollout.drafting.drafter import Drafter

_COLDEST = 1e-4  # stands for a temperature of 0


class Tokens(NamedTuple):
    """Those of the policy's step."""

    features: Tensor
    positions: Tensor
    slots: Tensor  # in the drafter's pages


class Requests(NamedTuple):
    seeds: Tensor
    temperatures: Tensor


class Chain:
    """Up to `rows` sequences, at addresses that a CUDA graph can hold. `cache` needs no step.

    The policy's step writes the drafter's keys, but has not yet drawn the token after each
    sequence's last. So that key is written again here, in a step with no drafts too.
    """

    def __init__(self, drafter: Drafter, cache: paged.Paged, rows: int, longest: int) -> None:
        self._drafter, self._cache, head = drafter, cache, drafter.head
        self._features = head.new_zeros(rows, head.shape[1])
        self._tokens = head.new_zeros(rows, dtype=torch.int64)
        self._seeds, self._places = torch.zeros_like(self._tokens), self._tokens.repeat(2, 1) - 1
        self._positions, self._slots = self._places
        self._temperatures = head.new_ones(rows, dtype=torch.float32)
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=head.device)
        self._page_table = self._query_starts.new_zeros(rows, -(-longest // cache.keys.shape[1]))

    def start(self, step: Tokens, last: Tensor, drawn: Tensor, owners: Tensor) -> None:
        """For each sequence, its `last` token that stands, and its place among the requests, for
        which the policy has just `drawn` a token. Further rows pad: they have no keys."""
        count = len(last)
        for source, own in zip(step, (self._features, self._positions, self._slots), strict=True):
            torch.index_select(source, 0, last, out=own[:count])
        torch.index_select(drawn, 0, owners, out=self._tokens[:count])
        self._places[:, count:].fill_(-1)

    def aim(self, requests: Requests, owners: Tensor, page_table: Tensor) -> None:
        """What it takes besides, if there are to be any drafts."""
        count = len(owners)
        for source, own in zip(requests, (self._seeds, self._temperatures), strict=True):
            torch.index_select(source, 0, owners, out=own[:count])
        self._page_table[:count] = page_table[:count, : self._page_table.shape[1]]

    def write(self, drafts: Tensor) -> None:
        """Fills `drafts [rows, depth]`.

        Each is drawn with the noise that the policy will have there, so the two agree about as
        often as their distributions do.
        """
        drafter, (rows, depth) = self._drafter, drafts.shape
        rotary = drafter.rotary(positions := self._positions[:rows])
        entry = drafter.enter(self._features[:rows], self._tokens[:rows])
        q = drafter.remember(entry, rotary, self._cache, self._slots[:rows])
        if not depth:
            return
        # Every draft asks from the same position, so one plan of the attention serves them all.
        sequences = self._page_table[:rows], self._query_starts[: rows + 1], (positions + 1).int()
        cache = self._cache._replace(step=paged.Step(*sequences, 1))
        temperatures = (self._temperatures[:rows, None] * drafter.logit_divisor).clamp_min(_COLDEST)
        logits, tokens = empty_aligned(q, rows, len(drafter.head)).fill_(-torch.inf), []
        for ahead in range(1, 1 + depth):
            state = drafter.leave(entry, paged.attend(q, cache, drafter.scale, drafter.window))
            short = drafter.logits(state, drafter.short_head)
            # The noise goes by column, so each logit goes back to its token's.
            logits.index_copy_(1, drafter.shortlist, short.div_(temperatures))
            tokens.append(draw(logits, self._seeds[:rows], positions + ahead, 1.0)[0])
            if ahead < depth:
                q = drafter.split(entry := drafter.enter(state, tokens[-1]), rotary)[0]
        drafts.copy_(torch.stack(tokens, dim=1))


def verify(drawn: Tensor, inputs: Tensor, starts: Tensor, most_rows: int) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens `[sequences, most_rows]`, and how many of them stand.

    Its rows begin at its place in `starts`. Their `inputs` are its last token and then its drafts,
    and at each the policy has `drawn` a token.
    """
    if len(drawn) == (len(starts) - 1) * most_rows:  # as in nearly every step
        tokens = drawn.view(-1, most_rows)
        agrees = tokens[:, :-1] == inputs.view(-1, most_rows)[:, 1:]
    else:
        rows = starts[:-1, None] + torch.arange(most_rows, device=starts.device)
        is_own, rows = rows < starts[1:, None], rows.clamp_max(len(drawn) - 1)
        tokens = drawn[rows]
        agrees = (tokens[:, :-1] == inputs[rows[:, 1:]]) & is_own[:, 1:]
    return tokens, 1 + agrees.cumprod(1).sum(1, dtype=torch.int32)
