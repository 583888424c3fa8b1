"""Which layers an adapter reaches, where `all-linear` does not settle that."""

import re
import warnings
from typing import Any

from torch import nn

from fp8lora.interop.experts import STACKS, TARGET_PARAMETERS, expert_wrappers, holds_experts
from fp8lora.interop.lora import is_refused
from fp8lora.models.multimodal import towers
from fp8lora.models.selection import is_linear_in_name_only


def expert_layers(model: nn.Module) -> list[nn.Module]:
    return [module for name, module in model.named_modules() if holds_experts(name, module)]


def linear_layers(model: Any) -> list[str]:
    """`all-linear` in the text model, without the experts and routers that PEFT may add to it."""
    head, outside = model.get_output_embeddings(), tuple(f"{name}." for name in towers(model))
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head
        if not f"{name}.".startswith(outside) and _takes_adapter(model, name, module)
    ]


def _takes_adapter(model: nn.Module, name: str, layer: nn.Module) -> bool:
    return not (is_linear_in_name_only(layer) or is_refused(model, name.rpartition(".")[2]))


def _is_all_linear(config: Any) -> bool:
    return str(config.target_modules).lower() == "all-linear"


def exclude_unadaptable(model: nn.Module, config: Any) -> None:
    """Keeps `all-linear` off the layers at which PEFT would fail, now or in the first forward."""
    linears = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear))
    names = [name for name, layer in linears if not _takes_adapter(model, name, layer)]
    if not (names and _is_all_linear(config)):
        return
    if isinstance(given := config.exclude_modules, str):
        config.exclude_modules = "|".join([given, *map(re.escape, names)])
    else:
        config.exclude_modules = {*(given or ()), *names}
    warnings.warn(
        f"'all-linear' leaves out {names[0]} and {len(names) - 1} more, which PEFT cannot adapt",
        stacklevel=3,
    )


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
    if _is_all_linear(config) and expert_layers(model) and not expert_wrappers(model):
        warnings.warn(
            "on this model PEFT's 'all-linear' gives the experts no adapter. To train them, add "
            f"target_parameters={TARGET_PARAMETERS}, or --expert-rank",
            stacklevel=3,
        )
