"""The trainer's plans, with their adapters where CUDA graphs can hold them. No weight is copied."""

from typing import Any

import torch
from transformers import LlamaConfig

from fp8lora.models import text_family
from fp8lora.ops.attention import causal
from fp8lora.ops.experts.layer import waits_for_device
from fp8lora.rollout.vllm.adapter import AdapterBuffers
from fp8lora.rollout.vllm.planned.exactness import plans_of
from fp8lora.runtime.feed_forward.mixture import Mixture
from fp8lora.runtime.inference import Inference
from fp8lora.runtime.parts import Norm


class PlannedWeights:
    """All that our own model class needs, of a transformers model that has no `why_not_planned`."""

    def __init__(self, model: Any, max_model_len: int) -> None:
        family, decoder, plans = text_family(model), model.get_decoder(), plans_of(model)
        assert family is not None and family.layer is not None
        head = model.get_output_embeddings().weight.detach()
        self.dtype, self.device = head.dtype, head.device
        self.adapters = AdapterBuffers(self.dtype)
        self.has_own_sampler = False  # until the engine takes it
        positions = torch.arange(max_model_len, device=self.device)[None]
        if family.position_axes > 1:
            positions = positions.expand(family.position_axes, -1, -1)
        signals = head.new_zeros(len(plans), max(len(p.gemms) for p in plans), dtype=torch.int32)
        adapters = [
            list(map(self.adapters.allocate, plan.gemms, own))
            for plan, own in zip(plans, signals, strict=True)
        ]
        self.inference = Inference(
            model.get_input_embeddings(),
            getattr(decoder, family.embedding_multiplier or "", 1),
            torch.cat(decoder.rotary_emb(head, positions)).to(self.dtype),
            plans,
            adapters,
            signals,
            Norm.of(decoder.norm, family.layer.stream_norm.offset),
            head,
            getattr(model.config, family.logit_divisor or "", 1),
        )

    @property
    def waits_for_device(self) -> bool:
        sublayers = (own for plan in self.inference.plans for own in plan.after.sublayers)
        stacks = (own.stacks for own in sublayers if isinstance(own, Mixture))
        return any(waits_for_device(own.stored, own.settings, self.dtype) for own in stacks)

    @property
    def config(self) -> LlamaConfig:
        """The sizes alone: vLLM would act on a family's name, its towers or its rotary's axes."""
        plans, head = self.inference.plans, self.inference.head
        entry, text = plans[0].entry, plans[0].mixer.config
        is_padded = causal.has_kernel(head, entry.head_dim)
        head_dim = causal.padded_dim(entry.head_dim) if is_padded else entry.head_dim
        config = LlamaConfig(
            vocab_size=len(head),
            num_hidden_layers=len(plans),
            num_key_value_heads=text.num_key_value_heads,
            head_dim=head_dim,
            max_position_embeddings=text.max_position_embeddings,
            bos_token_id=None,
            eos_token_id=None,
        )
        # Its constructor wants the one to be a multiple of the other.
        config.hidden_size, config.num_attention_heads = head.shape[1], entry.q_heads
        return config
