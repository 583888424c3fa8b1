"""Teaches the drafter from the hidden states that the update's passes compute anyway."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8lora.ops.attention.causal import attention
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.transfer import to_device
from fp8lora.rollout.drafting.budget import Budget
from fp8lora.rollout.drafting.drafter import Drafter
from fp8lora.rollout.drafting.optimizer import Optimizer
from fp8lora.rollout.drafting.pace import DRAFTS
from fp8lora.runtime.scoring.batch import TokenBatch

logger = logging.getLogger(__name__)

LESSON_TOKENS = 2560  # for one step of the optimizer
_LESSON_VOCABULARY = 16384  # The commonest tokens pin a state down well enough.
_PROMPT_TOKENS = 256  # that a completion keeps of its prompt
_DEPTH_WEIGHT = 0.8
_IMITATION = 0.3  # the weight of the distance to the policy's state, beside the cross-entropy


class Lesson(NamedTuple):
    """Pieces of sequences, one after another."""

    places: np.ndarray  # in the pass's row
    lengths: list[int]


def lessons_of(batch: TokenBatch) -> Iterator[Lesson]:
    """All of a pass's completions, in lessons of about one size.

    They are dealt out like cards, since a lesson on one prompt's group teaches much less.
    """
    pieces = [own[max(0, prompt - _PROMPT_TOKENS) :] for own, prompt in batch.sequences]
    count = -(-sum(map(len, pieces)) // LESSON_TOKENS)
    pieces = [piece for first in range(count) for piece in pieces[first::count]]
    places = np.concatenate(pieces)
    owners = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))
    for rows in np.array_split(np.arange(len(places)), count):
        yield Lesson(places[rows], np.unique(owners[rows], return_counts=True)[1].tolist())


def drafted_states(
    drafter: Drafter, states: Sequence[Tensor], tokens: Tensor, lengths: list[int]
) -> Iterator[Tensor]:
    """Normed, for each draft, as if a `Chain` had started at every token and guessed right."""
    segments = Segments(lengths, [None] * len(lengths), tokens.device)
    rotary = drafter.rotary(to_device(segments.positions(), tokens.device))
    state = drafter.features(states)
    for depth in range(1, 1 + max(DRAFTS)):
        q, *own = drafter.split(entry := drafter.enter(state, tokens.roll(-depth)), rotary)
        if depth == 1:
            k, v = own
        state = drafter.leave(entry, attention(q, k, v, segments, drafter.scale, drafter.window))
        yield state


class Teacher:
    """It draws no random number, and reads the policy's states detached from its gradient."""

    def __init__(
        self,
        drafter: Drafter,
        model: Any,
        temperature: float,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafter, self._decoder, self._clock = drafter, model.get_decoder(), clock
        self._temperature = temperature * drafter.logit_divisor
        self._optimizer: Optimizer | None = None  # until the first lesson
        self._has_given_way = False
        self.budget = Budget()

    @contextmanager
    def watching(self) -> Iterator[dict[int, Tensor]]:
        """The context for a pass's forward. It gives what `teach` takes, if a lesson is due."""
        watched: dict[int, Tensor] = {}

        def keep(index: int, module: Any, inputs: Any, output: Any) -> None:
            state = output if isinstance(output, Tensor) else output[0]
            watched[index] = state.detach().flatten(0, 1)

        layers = [self._decoder.layers[index] for index in self.drafter.tapped_layers]
        with ExitStack() as hooks:
            if not self._has_given_way and self.budget.left > 0:
                for index, module in enumerate([*layers, self._decoder]):
                    hooks.enter_context(module.register_forward_hook(partial(keep, index)))
            yield watched

    def teach(self, batch: TokenBatch, watched: dict[int, Tensor]) -> None:
        """After the backward of the pass that was watched, in the memory that it has freed."""
        if not watched:
            return
        states, tokens = [watched[index] for index in range(3)], batch.input_ids.flatten()
        start = self._settled_time()
        try:
            is_scored = torch.zeros_like(tokens, dtype=torch.bool)
            is_scored.index_fill_(0, batch.predictors, True)
            for lesson in lessons_of(batch):
                places = to_device(lesson.places, tokens.device)
                rows = [x[places] for x in states]
                self._learn(rows, tokens[places], is_scored[places], lesson.lengths)
                if self._settled_time() - start >= self.budget.left:
                    break
            self.drafter.refresh()
        except torch.OutOfMemoryError:
            self.give_way()
        self.budget.spend(self._clock() - start)

    def give_way(self) -> bool:
        """Frees all that learning takes, for good. False if there was nothing to free."""
        if self._has_given_way:
            return False
        logger.warning("Memory is short, so the drafter learns no more. It goes on drafting.")
        self._optimizer, self._has_given_way = None, True
        self.drafter.zero_grad()
        return True

    def _settled_time(self) -> float:
        if self.drafter.head.is_cuda:
            torch.cuda.synchronize(self.drafter.head.device)
        return self._clock()

    @torch.no_grad()
    def _learn(
        self, states: Sequence[Tensor], tokens: Tensor, is_scored: Tensor, lengths: list[int]
    ) -> None:
        """One step. The cross-entropy's gradient needs no logits kept, and none in fp32.

        That teaches a few directions for each token. The policy's state teaches all, so the squared
        distance to it counts too, scaled so that neither the head's size nor the state's matters.
        """
        drafter, following = self.drafter, np.concatenate([np.arange(n)[::-1] for n in lengths])
        head, room = drafter.short_head[:_LESSON_VOCABULARY], to_device(following, tokens.device)

        def chances(normed: Tensor) -> Tensor:
            return drafter.logits(normed, head).div_(self._temperature).softmax(-1)

        with torch.enable_grad():
            drafted = list(drafted_states(drafter, states, tokens, lengths))
        policy, gradients = chances(last := states[-1]), []
        # A checkpoint's layer has learned states of its own, which need not be like the policy's.
        pull = (0 if drafter.inherited else _IMITATION) * _size(head) / _size(last)
        for depth, normed in enumerate(drafted, start=1):
            errors = chances(own := normed.roll(depth, 0)).sub_(policy)
            gradient = (errors @ head).addcmul_(own.sub_(last), pull)
            weights = _DEPTH_WEIGHT**depth * ((room >= depth) & is_scored.roll(-depth))
            gradients.append(gradient.roll(-depth, 0).mul_(weights[:, None]))
        torch.autograd.backward(drafted, gradients)
        self._optimizer = self._optimizer or Optimizer(drafter)
        self._optimizer.step(drafter.learned_tokens)
        drafter.counts.index_add_(0, tokens, is_scored.long())


def _size(matrix: Tensor) -> Tensor:
    """The root of a row's mean squared length."""
    return matrix.norm() * len(matrix) ** -0.5
