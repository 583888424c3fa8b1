"""Log-probs of completions under a causal language model."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lora.interop.attention import SEGMENTS, packed_attention
from fp8lora.models import FAMILIES
from fp8lora.models.logits import LogitTransform, find_transform
from fp8lora.ops.ordered import take_rows
from fp8lora.rollout.distribution import log_kept_mass, truncates
from fp8lora.rollout.protocol import Sampling
from fp8lora.runtime.batch import Sample, TokenBatch
from fp8lora.runtime.head import recomputed_logprobs, token_logprobs
from fp8lora.training.recompute import GPUMemory, Recomputation

logger = logging.getLogger(__name__)

_LOGIT_CHUNK = 256  # tokens


class Scores(NamedTuple):
    """fp32 `[scored tokens]`, one sample after another."""

    logprobs: Tensor  # after temperature; differentiable
    as_sampled: Tensor  # after top-k and top-p too, if asked for, like a sampler's; detached
    entropy: Tensor  # after temperature; detached


def why_not_packable(config: Any) -> str | None:
    """Why sequences cannot share a row in this model, if they cannot."""
    text = config.get_text_config()
    # A multimodal family may hold a text model of its own, or one of any other family.
    for kind in {config.model_type, text.model_type} - {f"{config.model_type}_text"}:
        if kind not in FAMILIES:
            return f"packing is not known to be right for {kind} models"
    if (family := FAMILIES.get(text.model_type)) and (reason := family.obstacle(text)):
        return reason
    if text.attention_dropout:
        return "packed attention has no dropout: set the model's attention_dropout to 0"
    return None


class Scorer(nn.Module):
    """Wraps a transformers model. `sizes_recomputation` is `gradient_checkpointing="auto"`.

    It is a module so that FSDP has a root whose forward covers both the decoder and the head.
    """

    def __init__(self, model: Any, sizes_recomputation: bool = False) -> None:
        super().__init__()
        self.model = model
        self.device = model.device
        can_measure = sizes_recomputation and self.device.type == "cuda"
        self.recomputation = Recomputation(model, GPUMemory(self.device) if can_measure else None)
        obstacle = why_not_packable(model.config)
        self.packs = obstacle is None
        self.logit_transform: LogitTransform | None
        if self.packs:
            family = FAMILIES[model.config.model_type]
            self.logit_transform = LogitTransform(family.logit_divisor(model.config))
        else:
            self.logit_transform = find_transform(model)
            logger.warning("Training on padded batches, which is slower: %s.", obstacle)
        if self.logit_transform is None:
            logger.warning(
                "Holding all of a pass's logits at once, which takes more memory: %s does more "
                "around its head than scale or cap them.",
                type(model).__name__,
            )

    def scoring(self) -> AbstractContextManager[None]:
        """The context for calls to this module, and for their backward passes."""
        return packed_attention(self.model) if self.packs else nullcontext()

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
            states = take_rows(self._states(batch).flatten(0, 1), batch.predictors)
        if (transform := self.logit_transform) is not None and transform.cap is None:
            head, divisor = self.model.get_output_embeddings(), transform.divisor
            logprobs, entropy = token_logprobs(states, head, batch.targets, temperature * divisor)
        else:
            logprobs, entropy = recomputed_logprobs(
                states, self._logits, batch.targets, temperature, _LOGIT_CHUNK
            )
        if not (as_sampled and sampling and truncates(sampling)):
            return Scores(logprobs, logprobs.detach(), entropy)
        with torch.no_grad():
            chunks = zip(states.split(_LOGIT_CHUNK), batch.targets.split(_LOGIT_CHUNK), strict=True)
            kept = [log_kept_mass(self._logits(s), targets, sampling) for s, targets in chunks]
            return Scores(logprobs, logprobs - torch.cat(kept), entropy)

    def _states(self, batch: TokenBatch) -> Tensor:
        """The head's input or, where it is not known what follows that, the model's logits."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.segments:
            inputs |= {"position_ids": batch.position_ids, SEGMENTS: batch.segments}
        if self.logit_transform is not None:
            return self.model.base_model(**inputs).last_hidden_state
        return self.model(**inputs).logits

    def _logits(self, states: Tensor) -> Tensor:
        if self.logit_transform is None:
            return states
        return self.logit_transform(self.model.get_output_embeddings()(states))
