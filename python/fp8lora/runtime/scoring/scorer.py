"""Log-probs of completions under a causal language model."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lora.interop.attention import SEGMENTS
from fp8lora.interop.checkpointing import KEEPS_COSTLY
from fp8lora.ops.attention.prefix import Prefix
from fp8lora.ops.elementwise.fused_reference import capped
from fp8lora.ops.ordered import take_rows
from fp8lora.rollout.distribution import log_kept_mass, truncates
from fp8lora.rollout.protocol import Sampling
from fp8lora.runtime import costly
from fp8lora.runtime.scoring.batch import Sample, TokenBatch
from fp8lora.runtime.scoring.logits import CHUNK_TOKENS, Head, is_pending, lazy_head
from fp8lora.runtime.scoring.packing import (
    packed,
    prefix_token_bytes,
    prefix_unit,
    why_not_packable,
)
from fp8lora.runtime.scoring.recompute import GPUMemory, Recomputation

logger = logging.getLogger(__name__)

PREFIX_SHARE = 1 / 4  # of the memory that the weights leave


class Scores(NamedTuple):
    """fp32 `[scored tokens]`, one sample after another."""

    logprobs: Tensor  # after temperature; differentiable
    as_sampled: Tensor  # after top-k and top-p too, if asked for, like a sampler's; detached
    entropy: Tensor  # after temperature; detached
    balancing: Tensor | None = None  # a scalar: the routers' weighted loss, for each token
    batch: TokenBatch | None = None  # as they were laid out


class Scorer(nn.Module):
    """Wraps a transformers model. `sizes_recomputation` is `gradient_checkpointing="auto"`.

    It is a module so that FSDP has a root whose forward covers both the decoder and the head.
    """

    def __init__(
        self,
        model: Any,
        sizes_recomputation: bool = False,
        *,
        warns_of_padding: bool = True,
        balancing_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.model = model
        self.device = model.device
        self._balancing_weight = balancing_weight
        can_measure = sizes_recomputation and self.device.type == "cuda"
        self.recomputation = Recomputation(model, GPUMemory(self.device) if can_measure else None)
        obstacle = why_not_packable(model)
        self.packs = obstacle is None
        if obstacle and warns_of_padding:
            logger.warning("Training on padded batches, which is slower: %s.", obstacle)
        self._has_warned_of_logits = False
        self._prefix: Prefix | None = None
        self.prefix_unit = prefix_unit(model)
        # The balancing loss is of all the tokens in a pass, so those of a prompt must stay in it.
        self._prefix_token_bytes = (
            None if obstacle or balancing_weight else prefix_token_bytes(model)
        )

    def scoring(self) -> AbstractContextManager[None]:
        """The context for calls to this module, and for their backward passes."""
        return packed(self.model) if self.packs else nullcontext()

    @cached_property
    def longest_prefix(self) -> float:
        """That `continuing` takes. It does not follow free memory, so a run repeats its bits."""
        if self._prefix_token_bytes is None:
            return 0
        if self.device.type != "cuda":
            return math.inf
        total = torch.cuda.get_device_properties(self.device).total_memory
        weights = sum(getattr(weight, "qdata", weight).nbytes for weight in self.model.parameters())
        return PREFIX_SHARE * (total - weights) / max(1, self._prefix_token_bytes)

    @contextmanager
    def continuing(self, tokens: list[int], largest_pass: int) -> Iterator[None]:
        """For passes, and their backward passes, whose prompts all go on from `tokens`, if any.

        Those go through the model once as it begins, and back once as it ends.
        """
        if not tokens:
            yield
            return
        prefix, held = Prefix(len(tokens)), len(tokens) * (self._prefix_token_bytes or 0)
        with self.recomputation.together(len(tokens) + largest_pass, held):
            batch = TokenBatch.of_prefix(tokens, prefix, self.device)
            with self._recomputing(batch) as keeps:
                states, *_ = self._states(batch, keeps)
            try:
                self._prefix = prefix
                yield
            finally:
                self._prefix = None
        if states.requires_grad:  # The gradient comes in at what each mixer has kept.
            states.backward(torch.zeros_like(states))

    def forward(
        self,
        samples: Sequence[Sample],
        sampling: Sampling | None = None,
        *,
        as_sampled: bool = False,
    ) -> Scores:
        if self.packs:
            batch = TokenBatch.packed(samples, self.device, self._prefix)
        else:
            batch = TokenBatch.padded(samples, self.device)
        temperature = sampling.temperature if sampling else 1.0
        with self._recomputing(batch) as keeps:
            states, head, balancing = self._states(batch, keeps)
            states = take_rows(states.flatten(0, 1), batch.predictors)
        logprobs, entropy = head.logprobs(states, batch.targets, temperature)
        if not (as_sampled and sampling and truncates(sampling)):
            return Scores(logprobs, logprobs.detach(), entropy, balancing, batch)
        if head.divisor:  # as a temperature, unrounded, like the exact sampler
            sampling = replace(sampling, temperature=temperature * head.divisor)
            head = Head(head.module, (partial(capped, cap=head.cap),))
        with torch.no_grad():
            chunks = zip(states.split(CHUNK_TOKENS), batch.targets.split(CHUNK_TOKENS), strict=True)
            kept = [log_kept_mass(head.as_sampled(rows), ids, sampling) for rows, ids in chunks]
            return Scores(logprobs, logprobs - torch.cat(kept), entropy, balancing, batch)

    def _recomputing(self, batch: TokenBatch) -> AbstractContextManager[bool]:
        offered = costly.token_bytes(self.model, batch.segments.most_keys) if batch.segments else 0
        return self.recomputation.forward(batch.input_ids.numel(), offered)

    def _states(self, batch: TokenBatch, keeps: bool) -> tuple[Tensor, Head, Tensor | None]:
        """As far as the model must go for every token at once, the rest of it, and `balancing`."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.segments:
            inputs |= {"position_ids": batch.position_ids, SEGMENTS: batch.segments}
            inputs[KEEPS_COSTLY] = keeps
        balances = self._balancing_weight > 0 and torch.is_grad_enabled()
        if balances:
            inputs["output_router_logits"] = True
        with lazy_head(self.model):
            outputs = self.model(**inputs)
        logits, balancing = outputs.logits, self._balancing(outputs) if balances else None
        if is_pending(logits):
            return logits.hidden, logits.head, balancing
        if not self._has_warned_of_logits:
            self._has_warned_of_logits = True
            logger.warning(
                "Holding all of a pass's logits at once, which takes more memory: %s does more "
                "to them than scale or cap them.",
                type(self.model).__name__,
            )
        return logits, Head(nn.Identity(), divisor=None), balancing

    def _balancing(self, outputs: Any) -> Tensor:
        if not isinstance(loss := getattr(outputs, "aux_loss", None), Tensor):
            raise ValueError(
                f"transformers computes no balancing loss for {type(self.model).__name__}: set "
                "router_aux_loss_coef=0"
            )
        return self._balancing_weight * loss
