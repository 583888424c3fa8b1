"""Puts FP8 layers, adapters and fused layers into a model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from fp8lora.interop.experts import has_fp8_experts
from fp8lora.interop.lora_checks import check_lora_config
from fp8lora.interop.modules import ReplacedForward, hooks
from fp8lora.interop.pretrained import guard_save_pretrained, remove_hub_kernels
from fp8lora.interop.wrapping import expect_adapters, unwatched
from fp8lora.models import FAMILIES, text_family
from fp8lora.models.published_adapters import save_with_published_names
from fp8lora.models.selection import is_fp8, select_layers, warn_of_unquantized_experts
from fp8lora.models.targets import expert_layers, for_text_model, warn_if_experts_are_left_out
from fp8lora.nn.decoder import FusedLayer, fuse_decoder, fused_class
from fp8lora.nn.experts import adopt_while_compiling, matrices_of, quantize_experts
from fp8lora.nn.linear import FP8Linear, FP8LoRALinear, adopt
from fp8lora.nn.loss import chunked_loss_forward, is_stock_language_model
from fp8lora.ops.checks import check_modes
from fp8lora.runtime.storage import pack_projections
from fp8lora.tensor import FP8Tensor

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
    """Freezes the model's linear layers and its experts in FP8, in place.

    The head, routers, small gates and vision towers stay as they are, as do layers whose name
    contains an entry of `skip`. `backward` defaults to "fp8" with FP8 activations, and to
    "exact" without.
    """
    modes = model_modes(activations, backward)
    if isinstance(model, nn.Linear):
        raise TypeError("model is a single layer; use FP8Linear.from_linear")
    if any(isinstance(module, peft.tuners.lora.LoraLayer) for module in model.modules()):
        raise ValueError("model already has adapters; quantize it first, then call get_peft_model")
    names = select_layers(model, skip)
    if not names and not any(isinstance(weight, FP8Tensor) for weight in model.parameters()):
        raise ValueError(f"{type(model).__name__} has no nn.Linear layer to quantize")
    quantize_layers(model, names, scaling, None, matrices_of, block_size=block_size, **modes)
    fuse(model)
    guard_save_pretrained(model)
    expect_adapters(model)
    warn_of_unquantized_experts(model, skip)
    return model


def quantize_layers(
    model: nn.Module,
    names: Iterable[str],
    scaling: str,
    device: torch.device | None,
    read_experts: Callable[..., Any],
    **options: Any,
) -> None:
    """One at a time, so that each old weight is freed in its turn. Linear ones go to `device`."""
    places: dict[int, list[str]] = {}  # a shared layer has several
    for name in names:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    for own in places.values():
        old: Any = model.get_submodule(own[0])
        if is_fp8(old):
            continue
        if not isinstance(old, nn.Linear):
            quantize_experts(old, scaling, read_experts, **options)
            continue
        layer = FP8Linear.from_linear(old.to(device), scaling, **options)
        for name in own:
            install_linear(model, name, layer)


def install_linear(model: nn.Module, name: str, layer: FP8Linear) -> None:
    old: Any = model.get_submodule(name)
    if type(old) in (nn.Linear, FP8Linear):
        model.set_submodule(name, layer)
    else:  # a subclass keeps its own forward, which reaches the same op through the tensor
        old.weight, old.bias = layer.weight, layer.bias


def get_peft_model(
    model: nn.Module, config: peft.LoraConfig, adapter_name: str = "default", **kwargs: Any
) -> peft.PeftModel:
    """`peft.get_peft_model`, for LoRA. The config is copied, so it can be used again.

    Towers and sparse attention's indexers get adapters only from a target that is meant for them.
    """
    if not isinstance(config, peft.LoraConfig):
        raise TypeError(f"config must be a peft.LoraConfig, got {type(config).__name__}")
    check_lora_config(model, config)
    own = for_text_model(model, config)
    try:
        with unwatched(model):
            adapted = peft.get_peft_model(model, own, adapter_name, **kwargs)
    except ValueError as error:
        if "ParamWrapper does not work" not in str(error):
            raise
        raise ValueError(
            "adapters on experts and routers take no dropout, DoRA or lora_bias, and these targets "
            "reach them. Turn that setting off, or target other layers, as --expert-rank 0 does. "
            f"PEFT says: {error}"
        ) from None
    warn_if_experts_are_left_out(model, config)
    if expert_layers(model) and config.target_parameters == [] and not own.target_parameters:
        # PEFT has shortened these, and might load the short ones as the experts' names.
        own.target_modules = set(adapted.targeted_module_names)
    save_with_published_names(adapted)
    fuse(adapted)
    return adapted


def fuse(model: nn.Module) -> None:
    """Puts a model with FP8 layers on the fast path, whenever and however it gets its adapters.

    Modules, parameters and their names stay as they are.
    """
    if not any(isinstance(m, FP8Linear) or has_fp8_experts(m) for m in model.modules()):
        return
    pack_projections(model)
    module: Any
    for module in model.modules():
        adopt(module)
        for family in FAMILIES.values():
            if family.layer and family.defines(type(module), family.layer.class_name):
                module.__class__ = fused_class(module.__class__, family.model_type)
            elif family.layer and family.defines(type(module), family.decoder):
                fuse_decoder(module, family)
        if is_stock_language_model(module):
            if (declared := text_family(module)) and declared.layer:
                remove_hub_kernels(module)
            if "forward" not in vars(module):  # Others may replace it, as accelerate's offloading.
                module.forward = ReplacedForward(module, chunked_loss_forward)
        is_backbone = isinstance(module, PreTrainedModel) and module.base_model is module
        if is_backbone and _adopt_later_adapters not in hooks(module):
            module.register_forward_pre_hook(_adopt_later_adapters)
            if any(map(has_fp8_experts, module.modules())):
                module.register_forward_pre_hook(adopt_while_compiling)


def _adopt_later_adapters(module: nn.Module, inputs: Any = None) -> None:
    """A hook that finds the layers that PEFT has added since. A fused layer finds its own."""
    if not (torch.compiler.is_compiling() or isinstance(module, FusedLayer | FP8LoRALinear)):
        adopt(module)
        for child in module.children():
            _adopt_later_adapters(child)
