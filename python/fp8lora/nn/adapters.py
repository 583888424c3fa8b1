"""Turns PEFT's adapters into the one pair of matrices that a GEMM takes."""

from collections.abc import Sequence

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..ops.packing import Factors, Group, pack


def active_adapters(layer: nn.Module) -> list[str]:
    if not isinstance(layer, LoraLayer) or layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def why_not_packable(layer: LoraLayer | nn.Linear) -> str | None:
    """Why the layer's active adapters are not plain `x @ A.T @ B.T`, dropout aside."""
    lora: LoraLayer = layer
    for name in active_adapters(layer):
        if name in lora.lora_variant:
            return f"adapter {name!r} uses {type(lora.lora_variant[name]).__name__}"
        if lora.lora_bias[name]:
            return f"adapter {name!r} uses lora_bias"
    return None


def drops_out(layer: LoraLayer, name: str) -> bool:
    dropout = layer.lora_dropout[name]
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


def adapter_group(layers: Sequence[LoraLayer | nn.Linear]) -> Group:
    """The active adapters of layers that share an input, and whose outputs are concatenated."""
    factors, features = [], 0
    lora: LoraLayer
    for lora in layers:
        for name in active_adapters(lora):
            a, b = lora.lora_A[name].weight, lora.lora_B[name].weight
            factors.append(Factors(a, b, lora.scaling[name], features))
        features += lora.out_features
    return Group(factors, features)


def pack_adapters(
    layers: Sequence[LoraLayer | nn.Linear], dtype: torch.dtype
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`lora_a [R, K]` and `lora_b [sum of N, R]` for layers that share an input."""
    return pack([adapter_group(layers)], dtype)[0]
