"""Which layers an adapter reaches, where PEFT's reading of `target_modules` would go wrong."""

import copy
import re
import warnings
from collections.abc import Iterable
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from fp8lora.interop.experts import STACKS, TARGET_PARAMETERS, expert_wrappers, holds_experts
from fp8lora.interop.lora import is_refused
from fp8lora.models.multimodal import towers
from fp8lora.models.selection import is_linear_in_name_only

# The last are what Granite's and Mixtral's files call their experts' matrices.
_MLP_LAYERS = (
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj"),
    *("input_linear", "output_linear", "w1", "w2", "w3"),
)


def expert_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if holds_experts(name, module)]


def indexers(model: nn.Module) -> list[str]:
    """They choose the keys that sparse attention reads. A choice passes no gradient back."""
    return [name for name, m in model.named_modules() if type(m).__name__.endswith("Indexer")]


def untrained_parts(model: nn.Module) -> list[str]:
    """Those that a loss on text never reaches."""
    return [*towers(model), *indexers(model)]


def linear_layers(model: Any) -> list[str]:
    """`all-linear` in the text model, without the experts and routers that PEFT may add to it."""
    head, outside = model.get_output_embeddings(), tuple(f"{p}." for p in untrained_parts(model))
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head
        if not f"{name}.".startswith(outside) and _takes_adapter(model, name, module)
    ]


def _takes_adapter(model: nn.Module, name: str, layer: nn.Module) -> bool:
    return not (is_linear_in_name_only(layer) or is_refused(model, name.rpartition(".")[2]))


def _is_all_linear(targets: Any) -> bool:
    return str(targets).lower() == "all-linear"


def _matching(targets: Any, names: Iterable[str]) -> list[str]:
    config = LoraConfig(target_modules=targets)
    return [name for name in names if check_target_module_exists(config, name)]


def excluding(given: Any, modules: Iterable[str]) -> str:
    """An `exclude_modules` that leaves out these modules, whole, besides those of `given`."""
    if isinstance(given, str):
        earlier = [given]
    else:
        earlier = [rf"(.*\.)?{re.escape(name)}" for name in sorted(given or ())]
    return "|".join([*earlier, *(rf"{re.escape(name)}(\..*)?" for name in modules)])


def for_text_model(model: nn.Module, config: LoraConfig) -> LoraConfig:
    """A copy of `config` that keeps off towers, indexers and layers at which PEFT would fail."""
    config = copy.deepcopy(config)
    left_out = []
    for parts in (towers(model), indexers(model)):
        left_out += [] if _aims_at(parts, model, config.target_modules) else parts
    if _is_all_linear(config.target_modules):
        linears = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear))
        if names := [name for name, layer in linears if not _takes_adapter(model, name, layer)]:
            left_out += names
            warnings.warn(
                f"'all-linear' leaves out {names[0]} and {len(names) - 1} more, which PEFT cannot "
                "adapt",
                stacklevel=3,
            )
    elif not isinstance(config.target_modules, str | None):
        modules = [name for name, _ in model.named_modules()]
        asked = set(config.target_modules).difference(_MLP_LAYERS if expert_layers(model) else ())
        if unmatched := sorted(target for target in asked if not _matching([target], modules)):
            warnings.warn(f"the targets {unmatched} match no layer of this model", stacklevel=3)
    if left_out:
        config.exclude_modules = excluding(config.exclude_modules, left_out)
    return config


def exclude_unadaptable_towers(model: nn.Module, config: LoraConfig) -> None:
    """PEFT refuses a target that holds a linear layer and is none, as in Gemma 4's towers."""
    parts = towers(model)
    inside = (named for p in parts for named in model.get_submodule(p).named_modules(prefix=p))
    wrappers = [name for name, m in inside if isinstance(getattr(m, "linear", None), nn.Linear)]
    if config.target_modules and any(check_target_module_exists(config, n) for n in wrappers):
        config.exclude_modules = excluding(config.exclude_modules, parts)


def _aims_at(parts: list[str], model: nn.Module, targets: Any) -> bool:
    """Whether a target matches in a part, and either names it or matches nowhere else."""
    if not (targets and parts):
        return False
    names, inside = [name for name, _ in model.named_modules()], tuple(f"{p}." for p in parts)
    for target in [targets] if isinstance(targets, str) else ([entry] for entry in targets):
        is_inside = [f"{name}.".startswith(inside) for name in _matching(target, names)]
        is_named = any(part.rpartition(".")[2] in str(target) for part in parts)
        if any(is_inside) and (is_named or all(is_inside)):
            return True
    return False


def with_expert_rank(model: Any, settings: dict[str, Any], rank: int) -> dict[str, Any]:
    """`LoraConfig`'s settings, with this rank on each stack of experts, at an unchanged scale."""
    layers = [model.get_submodule(name) for name in expert_layers(model)]
    if not layers or not all(layer._parameters.keys() >= STACKS.keys() for layer in layers):
        raise ValueError(f"expert_rank is set, but {type(model).__name__} has no gated experts")
    if rank == 0:  # On some models PEFT takes a short name, such as `down_proj`, for the experts.
        targets = settings["target_modules"]
        plain = (n for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Embedding))
        names = linear_layers(model) if _is_all_linear(targets) else _matching(targets, plain)
        return settings | {"target_modules": names, "target_parameters": []}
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
    """After PEFT has adapted `model`. `config` is as it was before: PEFT rewrites its targets."""
    targets = config.target_modules
    if not targets or config.target_parameters == [] or expert_wrappers(model):
        return
    blocks = [name.rpartition(".")[0] for name in expert_layers(model)]
    as_if_dense = (f"{block}.{layer}" for block in blocks for layer in _MLP_LAYERS)
    if blocks and (_is_all_linear(targets) or _matching(targets, as_if_dense)):
        warnings.warn(
            "on this model target_modules gives the experts no adapter. To train them, add "
            f"target_parameters={TARGET_PARAMETERS}, or --expert-rank; to silence this, "
            "target_parameters=[], or --expert-rank 0",
            stacklevel=3,
        )
