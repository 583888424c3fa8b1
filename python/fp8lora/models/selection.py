"""The one rule for which of a model's layers become FP8."""

import warnings
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from fp8lora.interop.experts import DOWN, STACKS, holds_experts, why_not_plain
from fp8lora.models.multimodal import towers
from fp8lora.tensor import FP8Tensor
from fp8lora.tensor.core import LOGICAL_DTYPES

Layers = Iterable[tuple[str, nn.Module]]

_SHORTEST_SIDE = 16


def select_layers(
    model: nn.Module, skip: Sequence[str] = (), layers: Layers | None = None
) -> list[str]:
    """Names the linear layers and the stacked experts that should be FP8, or are already.

    Left out are the head, a multimodal model's towers, routers, small gates, what the model wants
    in fp32, and layers whose name contains an entry of `skip`. A shared layer is listed under all
    of its names, or under none.

    Args:
        layers: every module by name, if not `model.named_modules()`: a view without adapters.
    """
    named = dict(model.named_modules(remove_duplicate=False) if layers is None else layers)
    for part in _entries(skip):
        if not any(part in name for name in named):
            warnings.warn(f"the skip entry {part!r} matches no layer of this model", stacklevel=3)
    skipped = skipped_layers(named, skip)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    heads = {"lm_head", *(name for name, module in model.named_modules() if module is head)}
    small = [name for name in named if _is_router(name, named) or _is_small_gate(name, named)]
    whole_parts = tuple(f"{name}." for name in (*small, *towers(model)))
    precise = {
        f".{part}."
        for module in named.values()
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for part in getattr(module, attribute, None) or ()
    }
    linears = {n: m for n, m in named.items() if _is_linear(m) or _is_plain_experts(n, m)}
    left_out = {
        module
        for name, module in linears.items()
        if name in skipped
        or not heads.isdisjoint((name, name.rpartition(".")[2]))
        or f"{name}.".startswith(whole_parts)
        or any(part in f".{name}." for part in precise)
    }
    return [name for name, module in linears.items() if module not in left_out]


def layers_in(model: nn.Module) -> dict[str, nn.Module]:
    """Its transformer layers, by name."""
    return {n: m for n, m in model.named_modules() if isinstance(m, GradientCheckpointingLayer)}


def is_linear_in_name_only(module: nn.Module) -> bool:
    """A subclass whose result is no `[..., out_features]` tensor, for an adapter to add to."""
    is_router = type(module).__name__.endswith("Router")
    return isinstance(module, nn.Linear) and (is_router or _is_grouped(module))


def frozen_weights(layer: Any) -> dict[str, Tensor]:
    """Those of a selected layer's parameters that become FP8."""
    names = ["weight"] if isinstance(layer, nn.Linear) else STACKS
    return {name: getattr(layer, name) for name in names}


def is_fp8(layer: Any) -> bool:
    return all(isinstance(weight, FP8Tensor) for weight in frozen_weights(layer).values())


def unquantized_experts(
    model: nn.Module, skip: Sequence[str] = (), selected: Container[str] = ()
) -> str | None:
    """A sentence about the text model's experts that are not FP8, if there are any.

    It leaves out those that `skip` names, and those whose weights are `selected` to become FP8.
    """
    outside = tuple(f"{name}." for name in towers(model))
    left = {
        name: module
        for path, module in model.named_modules()
        if holds_experts(name := path.replace(".base_layer", ""), module)
        and not any(isinstance(p, FP8Tensor) for p in module.parameters())
        and f"{name}.{DOWN}" not in selected
        and not (name.startswith(outside) or skipped_layers([name], skip))
    }
    if not left:
        return None
    name, first = next(iter(left.items()))
    size = sum(p.nbytes for module in left.values() for p in module.parameters()) / 2**30
    reason = why_not_plain(first) or "they were skipped, or their checkpoint does not quantize them"
    return (
        f"The experts in {name} and {len(left) - 1} more layers ({type(first).__name__}, "
        f"{size:.1f} GiB) are not FP8: {reason}."
    )


def warn_of_unquantized_experts(
    model: nn.Module, skip: Sequence[str], selected: Container[str] = ()
) -> None:
    if sentence := unquantized_experts(model, skip, selected):
        warnings.warn(sentence, stacklevel=3)


def skipped_layers(names: Iterable[str], skip: Sequence[str]) -> set[str]:
    """The names that contain an entry of `skip`."""
    return {name for name in names if any(part in name for part in _entries(skip))}


def _entries(skip: Sequence[str]) -> Sequence[str]:
    return [skip] if isinstance(skip, str) else skip


def _is_linear(module: nn.Module) -> bool:
    """Some subclasses compute their weight, pack it, or reshape it into a stack of matrices."""
    if not isinstance(module, nn.Linear) or _is_grouped(module):
        return False
    weight = module._parameters.get("weight")
    is_ordinary = type(weight) is nn.Parameter and weight.dtype in LOGICAL_DTYPES
    return is_ordinary or isinstance(weight, FP8Tensor)


def _is_grouped(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GroupedLinear")


def _is_plain_experts(name: str, module: nn.Module) -> bool:
    is_plain = holds_experts(name, module) and why_not_plain(module) is None
    return is_plain and all(p.dtype in LOGICAL_DTYPES for p in module.parameters())


def _is_router(name: str, named: dict[str, nn.Module]) -> bool:
    """A router's rounding sends tokens to other experts, and it is too small to save anything."""
    parent, dot, leaf = name.rpartition(".")
    if "router" in leaf.split("_") or type(named[name]).__name__.endswith("Router"):
        return True
    return leaf.endswith("gate") and f"{parent}{dot}experts" in named


def _is_small_gate(name: str, named: dict[str, nn.Module]) -> bool:
    """Rounding one saves nothing, and its few rows would shrink the blocks of a whole export."""
    parent, _, leaf = name.rpartition(".")
    if hasattr(named.get(parent), "A_log"):  # a delta net's decay and strength, for each head
        return not {"a", "b", "ba"}.isdisjoint(leaf.split("_"))
    if leaf.startswith("per_layer_"):  # Gemma's gated input to each layer
        return True
    sides = (getattr(named[name], f"{end}_features", _SHORTEST_SIDE) for end in ("in", "out"))
    return min(sides) < _SHORTEST_SIDE and ".layers." in name and not leaf.endswith("_proj")
