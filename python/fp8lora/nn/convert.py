"""Puts FP8 layers, adapters and fused blocks into a model."""

import copy
import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, TypeVar

import peft
from torch import nn

from ..lora_checks import check_lora_config
from ..models.selection import select_layers
from ..ops.checks import check_modes
from ..save_guard import guard_save_pretrained
from ..tensor import FP8Tensor
from . import decoder, loss
from .linear import FP8Linear, FP8LoRALinear
from .storage import pack_projections

Model = TypeVar("Model", bound=nn.Module)


def model_modes(activations: str, backward: str | None) -> dict[str, str]:
    """Beside FP8 activations, FP8 gradients add little error. Weight-only stays exact."""
    if backward is None:
        backward = "fp8" if activations == "fp8" else "exact"
    check_modes(activations, backward)
    return {"activations": activations, "backward": backward}


def quantize_model(
    model: Model,
    scaling: str = "row",
    *,
    block_size: Sequence[int] = (128, 128),
    activations: str = "fp8",
    backward: str | None = None,
    skip: Sequence[str] = (),
) -> Model:
    """Freezes the model's linear layers in FP8, in place.

    The head and routers stay as they are, as do layers whose name contains an entry of `skip`.
    `backward` defaults to "fp8" with FP8 activations, and to "exact" without.
    """
    modes = model_modes(activations, backward)
    if isinstance(model, nn.Linear):
        raise TypeError("model is a single layer; use FP8Linear.from_linear")
    if any(isinstance(module, peft.tuners.lora.LoraLayer) for module in model.modules()):
        raise ValueError("model already has adapters; quantize it first, then call get_peft_model")
    places: dict[int, list[str]] = {}  # names, not modules: each old weight is freed in its turn
    for name in select_layers(model, skip):
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    if not places and not any(isinstance(weight, FP8Tensor) for weight in model.parameters()):
        raise ValueError(f"{type(model).__name__} has no nn.Linear layer to quantize")
    for names in places.values():
        linear: Any = model.get_submodule(names[0])
        if isinstance(linear.weight, FP8Tensor):
            continue
        layer = FP8Linear.from_linear(linear, scaling, block_size=block_size, **modes)
        if type(linear) is nn.Linear:
            for name in names:
                model.set_submodule(name, layer)
        else:  # a subclass keeps its own forward, which reaches the same op through the tensor
            linear.weight, linear.bias = layer.weight, layer.bias
    pack_projections(model)
    guard_save_pretrained(model)
    return model


def _replace_forward(module: nn.Module, replacement: Callable[..., Any]) -> None:
    if "forward" in vars(module):  # someone else got here first, such as accelerate's offloading
        return

    # Trainers and `generate` read the signature to learn which inputs the model takes.
    @functools.wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, *args, **kwargs)

    module.forward = MethodType(forward, module)


def get_peft_model(
    model: nn.Module, config: peft.LoraConfig, adapter_name: str = "default", **kwargs: Any
) -> peft.PeftModel:
    """`peft.get_peft_model`, with `FP8LoRALinear` layers and, where it can, fused blocks."""
    if not isinstance(config, peft.LoraConfig):
        raise TypeError(f"config must be a peft.LoraConfig, got {type(config).__name__}")
    check_lora_config(model, config)
    model = peft.get_peft_model(model, copy.deepcopy(config), adapter_name, **kwargs)
    fuse(model)
    return model


def fuse(model: nn.Module) -> None:
    """Switches a PEFT model over an FP8 base to the fused layers, keeping every parameter."""
    if not any(isinstance(module, FP8Linear) for module in model.modules()):
        return
    pack_projections(model)
    module: Any
    for module in model.modules():
        if type(module) is peft.tuners.lora.Linear and isinstance(module.base_layer, FP8Linear):
            module.__class__ = FP8LoRALinear  # it adds no state
        elif decoder.family(module, "DecoderLayer"):
            module.__class__ = decoder.fused_class(module.__class__)
        elif decoder.family(module, "ForCausalLM"):
            _replace_forward(module, loss.forward)
