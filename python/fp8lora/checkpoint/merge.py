"""Sees a PEFT model as the plain model that merging would give, one layer at a time."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from fp8lora.parallel.ranks import is_in_parts
from fp8lora.tensor import FP8Tensor


def base_model(model: Any) -> Any:
    """The transformers model inside PEFT's, DDP's and `torch.compile`'s wrappers."""
    while not isinstance(model, PreTrainedModel):
        if isinstance(model, PeftModel):
            if model.active_peft_config.is_prompt_learning:
                raise TypeError("a learned prompt cannot be merged into weights")
            model = model.get_base_model()
        elif isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            raise TypeError(f"model must be a transformers or PEFT model, got {type(model)}")
    if is_in_parts(model) or any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise TypeError("model is sharded: save its adapter, then run `fp8lora export`")
    return model


def layers(module: Any, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under its name in the plain model. An adapted layer counts as one."""
    if isinstance(module, TrainableTokensWrapper):
        module = module.token_adapter
    elif isinstance(module, ModulesToSaveWrapper):
        trained = [key for key in module.active_adapters if key in module.modules_to_save]
        in_use = trained and not module.disable_adapters
        module = module.modules_to_save[trained[0]] if in_use else module.original_module
    yield name, module
    for key, child in without_adapters(module)._modules.items():
        if child is not None:
            yield from layers(child, f"{name}.{key}" if name else key)


def plain_layers(model: Any) -> dict[str, Any]:
    return {name: without_adapters(layer) for name, layer in layers(model)}


def without_adapters(layer: Any) -> Any:
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    stored = layer._parameters | layer._buffers
    transient = layer._non_persistent_buffers_set
    return {key: t for key, t in stored.items() if t is not None and key not in transient}


def to_fp32(tensor: Tensor) -> Tensor:
    if isinstance(tensor, FP8Tensor):
        return tensor.dequantize(torch.float32)
    return tensor.detach().to(torch.float32, copy=True)


def merged(layer: Any) -> nn.Module:
    """An fp32 copy of an adapted layer's base, with its active adapters merged in.

    PEFT does the arithmetic, on a stand-in, so DoRA and its other variants merge as they should
    and the model is left as it was.
    """
    twin = copy.copy(layer)
    if not isinstance(layer, BaseTunerLayer):
        twin._parameters = {
            key: p if p is None else nn.Parameter(to_fp32(p), requires_grad=False)
            for key, p in layer._parameters.items()
        }
        return twin
    twin._modules = layer._modules | {"base_layer": merged(layer.base_layer)}
    twin.merged_adapters, twin._caches = [], {}
    pending = [name for name in layer.active_adapters if name not in layer.merged_adapters]
    if pending and not layer.disable_adapters:
        # Our layers refuse to merge, which the stand-in has no reason to.
        kind = next(
            (c for c in (lora.Linear, lora.ParamWrapper) if isinstance(layer, c)), type(layer)
        )
        kind.merge(twin, adapter_names=pending)
    return twin.base_layer
