"""vLLM's extension points: a quantization method with no weights, and a loader that aliases."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.v1.kv_cache_interface import AttentionSpec

from fp8lora.ops.delta.paged import PageLayout
from fp8lora.rollout.vllm.engine.cache import AttentionShape, Keys, State, cache_bytes
from fp8lora.rollout.vllm.mirror.mixture import MixtureWeights
from fp8lora.rollout.vllm.mirror.weights import SharedWeights
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.rollout.vllm.support import CannotServe

NAME = "fp8lora"
FIT_CACHE = "fit_cache"  # tells the loader that `kv_cache_memory_bytes` is only an upper limit

# vLLM builds its loader from a config that it copies, hashes and logs, so tensors go around it.
_weights: ContextVar[SharedWeights | PlannedWeights] = ContextVar("fp8lora_shared_weights")
shared_weights = _weights.get


def vllms_class(weights: SharedWeights | PlannedWeights) -> Any:
    """None if they are for a class of ours, which is built on them."""
    return weights.model_class if isinstance(weights, SharedWeights) else None


@contextmanager
def sharing(weights: SharedWeights | PlannedWeights) -> Iterator[dict[str, str]]:
    """Yields the `LLM` arguments with which an engine started inside this block uses `weights`."""
    token = _weights.set(weights)
    try:
        yield {"load_format": NAME} | ({"quantization": NAME} if vllms_class(weights) else {})
    finally:
        _weights.reset(token)


def layer_name(index: int) -> str:
    return f"model.layers.{index}.attention"


def attention_layers(
    shapes: Sequence[AttentionShape], vllm_config: Any, **options: Any
) -> list[Attention]:
    """For a class of ours. From these, vLLM learns which pages to keep, to free and to share."""
    lenders = [None if s.keys_from is None else layer_name(s.keys_from) for s in shapes]
    return [
        Attention(
            shape.heads,
            shape.head_dim,
            shape.scale,
            shape.kv_heads,
            cache_config=vllm_config.cache_config,
            logits_soft_cap=shape.soft_cap,
            per_layer_sliding_window=shape.window,
            prefix=layer_name(index),
            kv_sharing_target_layer_name=lenders[index],
            **options,
        )
        for index, shape in enumerate(shapes)
    ]


class SharedMethod(LinearMethodBase):
    """Serves linear layers, the head and the embeddings from what `SharedLoader` attaches."""

    def create_weights(self, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.projection(x)

    def embedding(self, layer: Any, token_ids: Tensor) -> Tensor:
        return nn.functional.embedding(token_ids, layer.weight)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # the head's projection reads the embeddings already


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

    def load_model(self, vllm_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().load_model(vllm_config, *args, **kwargs)
        if self.load_config.model_loader_extra_config.get(FIT_CACHE):
            _fit_cache(model, vllm_config)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        weights = shared_weights()
        if not (isinstance(weights, SharedWeights) and weights.model_class):
            return
        blocks = weights.blocks if isinstance(weights, MixtureWeights) else {}
        for name in blocks:
            model.set_submodule(name, nn.Identity())  # which expects none of the tensors
        _attach(model, weights)
        for name, block in blocks.items():
            model.set_submodule(name, block)


def _attach(model: Any, weights: SharedWeights) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    tables = [module for module in modules.values() if isinstance(module, VocabParallelEmbedding)]
    for table in tables:
        table.quant_method = SharedMethod()  # some classes do not ask for ours
    if not any(isinstance(table, ParallelLMHead) for table in tables):
        modules["lm_head"] = tables[0]  # a tied head may have no module of its own

    mismatches = []
    for name, projection in _renamed(model, weights.projections, modules, ".weight").items():
        layer: Any = modules.get(name)
        is_linear = isinstance(layer, LinearBase)
        if layer in tables or (is_linear and projection.shape == _shape(layer)):
            layer.quant_method, layer.projection = SharedMethod(), projection
        else:
            mismatches.append(name)
        if is_linear or isinstance(layer, ParallelLMHead):
            layer.weight = layer.bias = None  # its projection brings both

    parameters = {name: p for name, p in model.named_parameters() if ".projection." not in name}
    tensors = _renamed(model, weights.tensors, parameters)
    mismatches += parameters.keys() ^ tensors.keys()
    for name in parameters.keys() & tensors.keys():
        parameter, tensor = parameters[name], tensors[name].detach()
        if parameter.shape != tensor.shape and modules[name.rpartition(".")[0]] not in tables:
            mismatches.append(name)
        # Kernels want some vectors in fp32, such as a delta net's decay. Only those are copies.
        parameter.data = tensor.to(parameter.dtype) if tensor.dim() == 1 else tensor
    if mismatches:
        raise CannotServe(
            f"vLLM's {type(model).__name__} and the trainer's model differ in "
            f"{', '.join(sorted(mismatches)[:4])}"
        )


def _shape(layer: Any) -> tuple[int, int]:
    return layer.output_size, layer.input_size


def _renamed(
    model: Any, named: dict[str, Any], known: Container[str], ending: str = ""
) -> dict[str, Any]:
    """As the class renames a checkpoint's tensors, whose names are these plus `ending`."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)

    def rename(name: str) -> str:
        mapped = mapper.apply_list([name + ending]) if mapper and name not in known else []
        return mapped[0].removesuffix(ending) if mapped else name

    return {rename(name): value for name, value in named.items()}


def _fit_cache(model: nn.Module, config: Any) -> None:
    cache, scheduler = config.cache_config, config.scheduler_config
    layers: list[Keys | State] = []
    for layer in model.modules():
        if isinstance(layer, Attention) and layer.kv_sharing_target_layer_name is None:
            window = None if scheduler.disable_hybrid_kv_cache_manager else layer.sliding_window
            spec = AttentionSpec(
                block_size=1,
                num_kv_heads=layer.num_kv_heads,
                head_size=layer.head_size,
                dtype=config.model_config.dtype,
            )
            layers.append(Keys(layer.attn_backend.customize_spec(spec).page_size_bytes, window))
        elif isinstance(layer, MambaBase):
            page = PageLayout(tuple(layer.get_state_shape()), layer.get_state_dtype())
            layers.append(State(page.nbytes, cache.enable_prefix_caching))
    if not layers:  # another kind of attention
        return
    count = scheduler.max_num_active_seqs or scheduler.max_num_seqs
    step_tokens = 2 * scheduler.max_num_batched_tokens  # the next step is scheduled meanwhile
    length = config.model_config.max_model_len
    needed = cache_bytes(layers, length, count, step_tokens, cache.block_size)
    cache.kv_cache_memory_bytes = min(cache.kv_cache_memory_bytes, needed)
