"""Reads PEFT's LoRA layers."""

from typing import Any, NamedTuple

from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch import nn


class Lora(NamedTuple):
    """One adapter of one layer: `up(down(dropout(x))) * scaling`."""

    name: str
    down: nn.Linear
    up: nn.Linear
    dropout: nn.Module
    scaling: float

    @property
    def drops_out(self) -> bool:
        return self.dropout.training and not isinstance(self.dropout, nn.Identity)


def active_adapters(layer: Any) -> list[Lora]:
    """Those that the layer's `forward` would apply now. A layer that is not PEFT's has none."""
    if not isinstance(layer, LoraLayer) or layer.disable_adapters or layer.merged:
        return []
    downs, ups, dropouts = layer.lora_A, layer.lora_B, layer.lora_dropout
    return [
        Lora(name, downs[name], ups[name], dropouts[name], layer.scaling[name])
        for name in layer.active_adapters
        if name in downs
    ]


def why_not_packable(layer: Any) -> str | None:
    """Why the active adapters are not `x @ A.T @ B.T`, dropout aside."""
    for lora in active_adapters(layer):
        if lora.name in layer.lora_variant:
            return f"adapter {lora.name!r} uses {type(layer.lora_variant[lora.name]).__name__}"
        if layer.lora_bias[lora.name]:
            return f"adapter {lora.name!r} uses lora_bias"
        for matrix in (lora.down, lora.up):
            if type(matrix) is not nn.Linear:
                return f"adapter {lora.name!r} has a {type(matrix).__name__} for a matrix"
    return None


def is_refused(model: nn.Module, leaf: str) -> bool:
    """Whether PEFT puts no adapter on a layer of this name: Mamba's kernels would go past it."""
    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, leaf)
    except ValueError:
        return True
    return False
