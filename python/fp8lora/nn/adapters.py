"""Turns PEFT's adapters into the one pair of matrices that a GEMM takes."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..ops.packing import Factors, Group, pack


def child(module: nn.Module, *path: str) -> Any:
    """A submodule, without `nn.Module.__getattr__`, which a step would call thousands of times."""
    for name in path:
        module = module._modules[name]  # type: ignore[assignment]
    return module


def active_adapters(layer: Any) -> list[str]:
    if not isinstance(layer, LoraLayer) or layer.disable_adapters or layer.merged:
        return []
    present = child(layer, "lora_A")._modules
    return [name for name in layer.active_adapters if name in present]


def why_not_packable(layer: Any, names: list[str] | None = None) -> str | None:
    """Why these adapters, by default the active ones, are not `x @ A.T @ B.T`, dropout aside."""
    for name in active_adapters(layer) if names is None else names:
        if name in layer.lora_variant:
            return f"adapter {name!r} uses {type(layer.lora_variant[name]).__name__}"
        if layer.lora_bias[name]:
            return f"adapter {name!r} uses lora_bias"
    return None


def drops_out(layer: LoraLayer, name: str) -> bool:
    dropout = child(layer, "lora_dropout", name)
    return dropout.training and not isinstance(dropout, nn.Identity)


def is_observed(module: nn.Module) -> bool:
    """Whether something expects this module to be called: a hook, or a replaced `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def adapter_group(layers: Sequence[Any], names: Sequence[list[str]]) -> Group:
    """Each layer's named adapters. The layers share an input; their outputs are concatenated."""
    factors, features = [], 0
    for layer, own_names in zip(layers, names, strict=True):
        for name in own_names:
            a, b = child(layer, "lora_A", name).weight, child(layer, "lora_B", name).weight
            factors.append(Factors(a, b, layer.scaling[name], features))
        features += layer.out_features
    return Group(factors, features)


def pack_adapters(
    layers: Sequence[LoraLayer | nn.Linear], dtype: torch.dtype
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`lora_a [R, K]` and `lora_b [sum of N, R]` for layers that share an input."""
    return pack([adapter_group(layers, [active_adapters(layer) for layer in layers])], dtype)[0]
