"""Which layers of a model with experts an adapter reaches."""

import warnings
from typing import Any

from torch import nn

from ..interop.experts import STACKS, TARGET_PARAMETERS, expert_wrappers, holds_experts
from .multimodal import towers


def expert_layers(model: nn.Module) -> list[nn.Module]:
    return [module for name, module in model.named_modules() if holds_experts(name, module)]


def linear_layers(model: Any) -> list[str]:
    """`all-linear` in the text model, without the experts and routers that PEFT may add to it."""
    head, outside = model.get_output_embeddings(), tuple(f"{name}." for name in towers(model))
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head
        if not f"{name}.".startswith(outside)
    ]


def with_expert_rank(model: Any, settings: dict[str, Any], rank: int) -> dict[str, Any]:
    """`LoraConfig`'s settings, with this rank on each stack of experts, at an unchanged scale."""
    layers = expert_layers(model)
    if not layers or not all(layer._parameters.keys() >= STACKS.keys() for layer in layers):
        raise ValueError(f"expert_rank is set, but {type(model).__name__} has no gated experts")
    if rank == 0:
        is_all = settings["target_modules"] == "all-linear"
        return settings | ({"target_modules": linear_layers(model)} if is_all else {})
    if settings["lora_dropout"]:
        raise ValueError(
            "adapters on experts take no dropout: set lora_dropout or expert_rank to 0"
        )
    alpha = settings["lora_alpha"] * (rank / settings["r"]) ** (
        0.5 if settings["use_rslora"] else 1
    )
    # PEFT adds a pattern of its own for `all-linear`, saves them sorted, and takes the first match.
    patterns = [f"({stack})" for stack in TARGET_PARAMETERS]
    return settings | {
        "target_parameters": list(TARGET_PARAMETERS),
        "rank_pattern": dict.fromkeys(patterns, rank),
        "alpha_pattern": dict.fromkeys(patterns, alpha),
    }


def warn_if_experts_are_left_out(model: nn.Module, config: Any) -> None:
    """`config` is as it was before PEFT adapted `model`."""
    is_all = str(config.target_modules).lower() == "all-linear"
    if is_all and expert_layers(model) and not expert_wrappers(model):
        warnings.warn(
            "on this model PEFT's 'all-linear' gives the experts no adapter. To train them, add "
            f"target_parameters={TARGET_PARAMETERS}, or --expert-rank",
            stacklevel=3,
        )
