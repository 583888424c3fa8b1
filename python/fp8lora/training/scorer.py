"""Log-probs of completions under a causal language model."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lora.interop.attention import SEGMENTS
from fp8lora.nn.logits import CHUNK_TOKENS, Head, is_pending, lazy_head
from fp8lora.ops.ordered import take_rows
from fp8lora.rollout.distribution import log_kept_mass, truncates
from fp8lora.rollout.protocol import Sampling
from fp8lora.runtime.batch import Sample, TokenBatch
from fp8lora.training.packing import packed, why_not_packable
from fp8lora.training.recompute import GPUMemory, Recomputation

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    """fp32 `[scored tokens]`, one sample after another."""

    logprobs: Tensor  # after temperature; differentiable
    as_sampled: Tensor  # after top-k and top-p too, if asked for, like a sampler's; detached
    entropy: Tensor  # after temperature; detached


class Scorer(nn.Module):
    """Wraps a transformers model. `sizes_recomputation` is `gradient_checkpointing="auto"`.

    It is a module so that FSDP has a root whose forward covers both the decoder and the head.
    """

    def __init__(
        self, model: Any, sizes_recomputation: bool = False, *, warns_of_padding: bool = True
    ) -> None:
        super().__init__()
        self.model = model
        self.device = model.device
        can_measure = sizes_recomputation and self.device.type == "cuda"
        self.recomputation = Recomputation(model, GPUMemory(self.device) if can_measure else None)
        obstacle = why_not_packable(model)
        self.packs = obstacle is None
        if obstacle and warns_of_padding:
            logger.warning("Training on padded batches, which is slower: %s.", obstacle)
        self._has_warned_of_logits = False

    def scoring(self) -> AbstractContextManager[None]:
        """The context for calls to this module, and for their backward passes."""
        return packed(self.model) if self.packs else nullcontext()

    def forward(
        self,
        samples: Sequence[Sample],
        sampling: Sampling | None = None,
        *,
        as_sampled: bool = False,
    ) -> Scores:
        batch = (TokenBatch.packed if self.packs else TokenBatch.padded)(samples, self.device)
        temperature = sampling.temperature if sampling else 1.0
        with self.recomputation.forward(batch.input_ids.numel()):
            states, head = self._states(batch)
            states = take_rows(states.flatten(0, 1), batch.predictors)
        logprobs, entropy = head.logprobs(states, batch.targets, temperature)
        if not (as_sampled and sampling and truncates(sampling)):
            return Scores(logprobs, logprobs.detach(), entropy)
        if head.divisor and not head.cap:  # as a temperature, unrounded, like the exact sampler
            sampling = replace(sampling, temperature=temperature * head.divisor)
            head = Head(head.module)
        with torch.no_grad():
            chunks = zip(states.split(CHUNK_TOKENS), batch.targets.split(CHUNK_TOKENS), strict=True)
            kept = [log_kept_mass(head(rows), targets, sampling) for rows, targets in chunks]
            return Scores(logprobs, logprobs - torch.cat(kept), entropy)

    def _states(self, batch: TokenBatch) -> tuple[Tensor, Head]:
        """As far as the model must go for every token at once, and the rest of it."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.segments:
            inputs |= {"position_ids": batch.position_ids, SEGMENTS: batch.segments}
        with lazy_head(self.model):
            logits = self.model(**inputs).logits
        if is_pending(logits):
            return logits.hidden, logits.head
        if not self._has_warned_of_logits:
            self._has_warned_of_logits = True
            logger.warning(
                "Holding all of a pass's logits at once, which takes more memory: %s does more "
                "to them than scale or cap them.",
                type(self.model).__name__,
            )
        return logits, Head(nn.Identity(), divisor=None)
