"""Notices when PEFT wraps one of our bases without `fp8lora.get_peft_model`, as TRL makes it do."""

import copy
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from peft import LoraModel
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fp8lora.interop.modules import ReplacedForward, attribute_set
from fp8lora.models.adapter_names import accept_either_names, was_loaded_as_text
from fp8lora.models.multimodal import towers
from fp8lora.models.published_adapters import save_own_adapters_alike, save_with_published_names
from fp8lora.models.targets import (
    exclude_unadaptable_towers,
    expert_layers,
    warn_if_experts_are_left_out,
)
from fp8lora.parallel.adapters import whole_adapter
from fp8lora.parallel.ranks import is_in_parts

_IS_WATCHED = "_fp8lora_is_watched"


def expect_adapters(base: nn.Module) -> None:
    accept_either_names(base)
    save_own_adapters_alike(base)
    # Any other base needs nothing of its wrapper, and so leaves torch as it is.
    if towers(base) or was_loaded_as_text(base) or expert_layers(base) or is_in_parts(base):
        setattr(base, _IS_WATCHED, True)
        _start_watching()


def unwatched(base: nn.Module) -> AbstractContextManager[None]:
    return attribute_set(base, _IS_WATCHED, False)


@cache
def _start_watching() -> None:
    """A module cannot see what wraps it. Only this hook of torch's shows that."""
    register_module_module_registration_hook(_notice)


def _notice(parent: Any, name: str, child: Any) -> None:
    """torch calls this whenever any module is given a child. It changes only wrappers of ours."""
    if name == "model" and isinstance(parent, LoraModel) and hasattr(child, _IS_WATCHED):
        parent.inject_adapter = ReplacedForward(parent, _inject_adapter)
    if name == "base_model" and isinstance(child, LoraModel) and hasattr(child.model, _IS_WATCHED):
        save_with_published_names(parent, child.model)


def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Every route to an adapter, the first or a later one, goes through this method of PEFT's."""
    config, is_watched = tuner.peft_config[adapter_name], getattr(model, _IS_WATCHED, False)
    asked = copy.deepcopy(config)
    if is_watched:
        exclude_unadaptable_towers(model, config)
    with whole_adapter(model, config):
        type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    if is_watched and not config.inference_mode:
        warn_if_experts_are_left_out(model, asked)
