"""The trainer's plans, with their adapters where CUDA graphs can hold them. No weight is copied."""

from typing import Any

import torch

from fp8lora.models import FAMILIES
from fp8lora.rollout.vllm.adapter import AdapterBuffers
from fp8lora.rollout.vllm.exactness import plans_of
from fp8lora.runtime.inference import Inference
from fp8lora.runtime.parts import Norm


class PlannedWeights:
    """All that our own model class needs, of a transformers model that has no `why_not_planned`."""

    def __init__(self, model: Any, max_model_len: int) -> None:
        embeddings = model.get_input_embeddings().weight.detach()
        self.dtype, self.device = embeddings.dtype, embeddings.device
        self.adapters = AdapterBuffers(self.dtype)
        self.has_own_sampler = False  # until the engine takes it
        positions = torch.arange(max_model_len, device=self.device)[None]
        plans, norm = plans_of(model), FAMILIES[model.config.model_type].stock_final_norm(model)
        signals = embeddings.new_zeros(len(plans), len(plans[0].gemms), dtype=torch.int32)
        adapters = [
            list(map(self.adapters.allocate, plan.gemms, own))
            for plan, own in zip(plans, signals, strict=True)
        ]
        self.inference = Inference(
            embeddings,
            torch.cat(model.base_model.rotary_emb(embeddings, positions)),
            plans,
            adapters,
            signals,
            Norm(norm.weight, norm.variance_epsilon),
            model.get_output_embeddings().weight.detach(),
        )
