"""Notices when PEFT wraps one of our bases without `fp8lora.get_peft_model`, as TRL makes it do."""

from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

from peft import LoraModel, PeftModel
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fp8lora.interop.modules import attribute_set
from fp8lora.models.adapter_names import accept_either_names
from fp8lora.models.published_adapters import save_own_adapters_alike, save_with_published_names
from fp8lora.models.targets import exclude_unadaptable_towers, warn_if_experts_are_left_out

_IS_WATCHED = "_fp8lora_is_watched"


def expect_adapters(base: nn.Module) -> None:
    accept_either_names(base)
    save_own_adapters_alike(base)
    setattr(base, _IS_WATCHED, True)
    _start_watching()


def unwatched(base: nn.Module) -> AbstractContextManager[None]:
    return attribute_set(base, _IS_WATCHED, False)


@cache
def _start_watching() -> None:
    """A module cannot see what wraps it. Only this hook of torch's shows that."""
    register_module_module_registration_hook(_notice)


def _notice(parent: Any, name: str, child: Any) -> None:
    if isinstance(parent, LoraModel) and name == "model" and getattr(child, _IS_WATCHED, False):
        parent._pre_injection_hook = partial(_before_injection, parent)
    is_wrapping = isinstance(parent, PeftModel) and isinstance(child, LoraModel)
    if is_wrapping and getattr(child.model, _IS_WATCHED, False):
        save_with_published_names(parent, child.model)
        if not (config := child.peft_config[parent.active_adapter]).inference_mode:
            warn_if_experts_are_left_out(child.model, config)


def _before_injection(tuner: Any, base: nn.Module, config: Any, adapter_name: str) -> None:
    del tuner._pre_injection_hook
    exclude_unadaptable_towers(base, config)
    tuner._pre_injection_hook(base, config, adapter_name)
