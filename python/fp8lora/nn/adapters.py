"""Turns PEFT's adapters into the one pair of matrices that a GEMM takes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..ops.gemm import RANK_MULTIPLE


def active_adapters(layer: nn.Module) -> list[str]:
    if not isinstance(layer, LoraLayer) or layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def why_not_packable(layer: nn.Module) -> str | None:
    """Why the layer's active adapters are not plain `x @ A.T @ B.T`, dropout aside."""
    lora: LoraLayer = layer
    for name in active_adapters(layer):
        if name in lora.lora_variant:
            return f"adapter {name!r} uses {type(lora.lora_variant[name]).__name__}"
        if lora.lora_B[name].bias is not None:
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


def pack_adapters(
    layers: Sequence[LoraLayer | nn.Linear], dtype: torch.dtype
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`lora_a [R, K]` and `lora_b [sum of N, R]` for layers that share an input.

    `lora_a` carries each adapter's scaling; `lora_b` is block-diagonal, a block to a layer.
    """
    downs, ups = [], []
    lora: LoraLayer
    for lora in layers:
        names = active_adapters(lora)
        downs += [lora.lora_A[name].weight * lora.scaling[name] for name in names]
        ups.append([lora.lora_B[name].weight for name in names])
    if not downs:
        return None, None
    blocks = [
        _concatenate(up, dim=1) if up else downs[0].new_empty(layer.out_features, 0)
        for layer, up in zip(layers, ups, strict=True)
    ]
    lora_a = _concatenate(downs, dim=0).to(dtype)
    lora_b = (blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)).to(dtype)
    if padding := -lora_a.shape[0] % RANK_MULTIPLE:
        return F.pad(lora_a, (0, 0, 0, padding)), F.pad(lora_b, (0, padding))
    return lora_a, lora_b


def _concatenate(matrices: list[Tensor], dim: int) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices, dim)
