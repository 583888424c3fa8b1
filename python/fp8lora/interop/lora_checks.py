"""Refuses, by name, the adapter settings that a frozen FP8 weight cannot honour."""

from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from fp8lora.tensor import FP8Tensor

# Each of these decomposes the base's weight, and most then subtract the adapter from it.
_DECOMPOSING = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga", "mica")


def check_lora_config(model: nn.Module, config: Any) -> None:
    """Call it before PEFT changes `model`."""
    layers = [
        name.rpartition(".")[0]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if isinstance(weight, FP8Tensor)
    ]
    for entry in getattr(config, "modules_to_save", None) or ():
        for layer in layers:
            if f".{entry}." in f".{layer}.":
                raise ValueError(
                    f"modules_to_save names {entry!r}, but {layer} is frozen in FP8 and cannot be "
                    f"trained. Load the base with skip=[{entry!r}]"
                )
    method = getattr(config, "init_lora_weights", None)
    if str(method).lower().startswith(_DECOMPOSING):
        targets_all = config.target_modules in (None, "all-linear")
        if any(targets_all or check_target_module_exists(config, layer) for layer in layers):
            raise ValueError(
                f"init_lora_weights={method!r} decomposes the base's weights, which are frozen in "
                "FP8. Use the default or 'gaussian', or load the base with load_in_fp8=False"
            )


def check_trainable(model: nn.Module) -> None:
    """For a model that PEFT has already changed."""
    for name, weight in model.named_parameters():
        if weight.requires_grad and isinstance(weight, FP8Tensor):
            raise ValueError(
                f"{name} is to be trained, by modules_to_save or requires_grad, but is frozen in "
                "FP8. Load the base with that layer in skip"
            )
