"""vLLM's extension points: a quantization method with no weights, and a loader that aliases."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.model_executor.models.llama import LlamaForCausalLM

from fp8lora.rollout.vllm.planned import PlannedWeights
from fp8lora.rollout.vllm.weights import SharedWeights

NAME = "fp8lora"

# Under their own names, later releases serve Llama and its kin through transformers' classes, and
# patch those for good. A projection brings its own bias, so this one class fits them all.
LIKE_LLAMA = "FP8LoRALlamaForCausalLM"
ModelRegistry.register_model(LIKE_LLAMA, LlamaForCausalLM)

# vLLM builds its loader from a config that it copies, hashes and logs, so tensors go around it.
_weights: ContextVar[SharedWeights | PlannedWeights] = ContextVar("fp8lora_shared_weights")
shared_weights = _weights.get


@contextmanager
def sharing(weights: SharedWeights | PlannedWeights) -> Iterator[dict[str, str]]:
    """Yields the `LLM` arguments with which an engine started inside this block uses `weights`."""
    token = _weights.set(weights)
    try:
        yield {"load_format": NAME} | (
            {"quantization": NAME} if isinstance(weights, SharedWeights) else {}
        )
    finally:
        _weights.reset(token)


class SharedMethod(LinearMethodBase):
    """Serves linear layers, the head and the embeddings from what `SharedLoader` attaches."""

    def create_weights(self, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.projection(x)

    def embedding(self, layer: Any, token_ids: Tensor) -> Tensor:
        return nn.functional.embedding(token_ids, layer.weight)


@register_quantization_config(NAME)
class SharedConfig(QuantizationConfig):
    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # the op has a reference path for every device

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SharedConfig":
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> SharedMethod | None:
        return SharedMethod() if isinstance(layer, LinearBase | VocabParallelEmbedding) else None


@register_model_loader(NAME)
class SharedLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        weights = shared_weights()
        if isinstance(weights, PlannedWeights):
            return  # our own model class was built on them
        linears = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, LinearBase | ParallelLMHead)
        }
        for layer in linears.values():
            layer.weight = layer.bias = None  # its projection brings both
        parameters = dict(model.named_parameters())
        wanted, offered = {*linears, *parameters}, {*weights.projections, *weights.tensors}
        if wanted != offered:
            raise RuntimeError(
                f"vLLM's {type(model).__name__} does not match the trainer's model. "
                f"Only vLLM has {sorted(wanted - offered)[:4]}, "
                f"and only the trainer {sorted(offered - wanted)[:4]}"
            )
        for name, layer in linears.items():
            layer.projection = weights.projections[name]
        for name, parameter in parameters.items():
            parameter.data = weights.tensors[name].detach()
