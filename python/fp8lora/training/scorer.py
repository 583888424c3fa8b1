"""Log-probs of completions under a causal language model."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lora.interop.attention import SEGMENTS, packed_attention
from fp8lora.models import FAMILIES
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
        self.has_plain_head = self.packs or _logits_are_the_heads_output(model)
        if obstacle:
            logger.warning("Training on padded batches, which is slower: %s.", obstacle)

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
        if self.has_plain_head:
            head = self.model.get_output_embeddings()
            logprobs, entropy = token_logprobs(states, head, batch.targets, temperature)
        else:
            head = nn.Identity()
            logprobs, entropy = recomputed_logprobs(
                states, head, batch.targets, temperature, _LOGIT_CHUNK
            )
        if not (as_sampled and sampling and truncates(sampling)):
            return Scores(logprobs, logprobs.detach(), entropy)
        with torch.no_grad():
            kept = [log_kept_mass(head(s), t, sampling) for s, t in _chunks(states, batch.targets)]
            return Scores(logprobs, logprobs - torch.cat(kept), entropy)

    def _states(self, batch: TokenBatch) -> Tensor:
        """The head's input or, where the model does more to its logits, those logits."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.segments:
            inputs |= {"position_ids": batch.position_ids, SEGMENTS: batch.segments}
        if self.has_plain_head:
            return self.model.base_model(**inputs).last_hidden_state
        return self.model(**inputs).logits


def _chunks(states: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(states.split(_LOGIT_CHUNK), targets.split(_LOGIT_CHUNK), strict=True))


@torch.no_grad()
def _logits_are_the_heads_output(model: Any) -> bool:
    """Whether nothing scales or caps what goes into the head or what comes out of it."""
    head, seen = model.get_output_embeddings(), {}
    if head is None or model.base_model is model:
        return False

    def record_hidden(module: nn.Module, inputs: Any, output: Any) -> None:
        seen["hidden"] = output[0].clone()

    def substitute_logits(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        # Real logits may be too small for a soft cap to show.
        seen["head_input"], seen["logits"] = inputs[0], torch.full_like(output, 96.0)
        return seen["logits"].clone()

    with (
        model.base_model.register_forward_hook(record_hidden),
        head.register_forward_hook(substitute_logits),
    ):
        ids = torch.arange(2, device=model.device)[None]
        logits = model(input_ids=ids, use_cache=False).logits
    return (
        len(seen) == 3
        and torch.equal(seen["hidden"].float(), seen["head_input"].float())
        and torch.equal(seen["logits"].float(), logits.float())
    )
