"""A hybrid with experts, on vLLM's class for its dense sibling. No weight is copied.

vLLM keeps the delta nets and their states, and each of its MLPs gives way to transformers' block.
"""

import copy
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from fp8lora.models import Family
from fp8lora.rollout.vllm.mirror.decoder import fill
from fp8lora.rollout.vllm.mirror.weights import SharedWeights, text_parts


class _Block(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x[None])[0]


class MixtureWeights(SharedWeights):
    """`blocks` are by the names of the MLPs that they replace."""

    def __init__(
        self, model: PeftModel, activations: str, family: Family, dense_class: Any
    ) -> None:
        super().__init__(model, activations, dense_class.packed_modules_mapping, dense_class)
        assert family.layer is not None
        base, attribute = model.get_base_model(), family.layer.feed_forward.attribute
        decoder, self._model_type = base.get_decoder(), family.dense_sibling
        self.blocks: dict[str, nn.Module] = {}
        for index, layer in enumerate(decoder.layers):
            name = f"{text_parts(base)[0]}.layers.{index}.{attribute}"
            original = getattr(layer, attribute)
            with torch.device("meta"):
                block = type(original)(copy.deepcopy(decoder.config))
            fill(block, original, self, f"{name}.")
            self.blocks[name] = _Block(block).eval()
        inside = tuple(f"{name}." for name in self.blocks)
        self.projections = {n: p for n, p in self.projections.items() if not n.startswith(inside)}
        self.tensors = {n: t for n, t in self.tensors.items() if not n.startswith(inside)}

    def dense_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """vLLM would act on any setting about experts."""
        kept = {key: v for key, v in config.items() if "expert" not in key and "moe" not in key}
        if self._model_type == config["model_type"]:
            kept["num_experts"] = 0
        return kept | {"model_type": self._model_type, "intermediate_size": config["hidden_size"]}
