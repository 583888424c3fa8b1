"""Reads transformers' stacked experts, and PEFT's adapters on them."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from ..ops.fused_reference import GELU_TANH, SILU
from ..ops.gemm import RANK_MULTIPLE
from .lora import active_adapters

GATE_UP, DOWN = "gate_up_proj", "down_proj"
# Each stack, and the matrices that lie one below another in an expert of it.
STACKS = {GATE_UP: 2, DOWN: 1}
TARGET_PARAMETERS = [f"experts.{name}" for name in STACKS]  # as PEFT takes them

ACTIVATIONS = {
    nn.SiLU: SILU,
    activations.SiLUActivation: SILU,
    activations.GELUTanh: GELU_TANH,
    activations.NewGELUActivation: GELU_TANH,
}
_IMPLEMENTATION = "fp8lora"


def holds_experts(name: str, module: nn.Module) -> bool:
    """Whether its own parameters are the matrices of several experts, in whatever layout."""
    path = name.replace(".base_layer", "").split(".")
    is_named_so = "experts" in path[-2:] or type(module).__name__.endswith("Experts")
    has_matrices = any(p is not None and p.dim() > 1 for p in module._parameters.values())
    return is_named_so and has_matrices and not isinstance(module, nn.Linear)


def why_not_plain(module: Any) -> str | None:
    """Why the experts are not `down(activation(gate(x)) * up(x))`, behind the experts interface."""
    if not hasattr(module, "is_concatenated") or not hasattr(type(module).forward, "__wrapped__"):
        return "they do not use transformers' experts interface"
    oddities = {
        "have biases": module.has_bias,
        "have no gate": not module.has_gate,
        "are transposed or interleaved": module.is_transposed or not module.is_concatenated,
        "end in a norm": getattr(module, "has_post_expert_norm", False),
        "have a gate of their own": type(module)._apply_gate is not moe._default_apply_gate,
        "have an activation other than SiLU or GELU's tanh form": (
            type(getattr(module, "act_fn", None)) not in ACTIVATIONS
        ),
        "have other weights": module._parameters.keys() != STACKS.keys(),
    }
    return next((f"they {text}" for text, is_so in oddities.items() if is_so), None)


class Choice:
    """Stands for one module's config, to choose our implementation for that module alone."""

    _experts_implementation = _IMPLEMENTATION

    def __init__(self, forward: Any) -> None:
        self._forward = forward
        moe.ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._forward,)


def eager_forward(module: Any, *inputs: Tensor) -> Tensor:
    """The class's own loop over its experts."""
    return type(module).forward.__wrapped__(module, *inputs)


def unwrap(layer: Any) -> tuple[Any, dict[str, Any]]:
    """The module inside PEFT's wrappers, which nest, and those by the parameter that they adapt."""
    wrappers = {}
    while isinstance(layer, ParamWrapper):
        wrappers[layer.parameter_name] = layer
        layer = layer.base_layer
    return layer, wrappers


def expert_wrappers(model: nn.Module) -> list[Any]:
    layers = (module for module in model.modules() if isinstance(module, ParamWrapper))
    return [layer for layer in layers if layer.get_param().dim() == 3]


def factors(stack: Tensor, wrapper: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The active adapters as `a [E, R, K]`, with their scaling, and `b [E, N, R]`. R is padded.

    PEFT's A is `[E * r, K]`, and its B is `[N, r * E]`, where the expert varies fastest.
    """
    (count, n, k), loras = stack.shape, active_adapters(wrapper)
    if not loras:
        options: dict[str, Any] = {"dtype": dtype, "device": stack.device}
        return torch.empty(count, 0, k, **options), torch.empty(count, n, 0, **options)
    downs = [(lora.down.weight * lora.scaling).to(dtype).view(count, -1, k) for lora in loras]
    ups = [lora.up.weight.to(dtype).view(n, -1, count).permute(2, 0, 1) for lora in loras]
    a, b = (downs[0], ups[0]) if len(loras) == 1 else (torch.cat(downs, 1), torch.cat(ups, 2))
    if padding := -a.shape[1] % RANK_MULTIPLE:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    return a, b.contiguous()


def adapted_weight(wrapper: Any) -> Tensor:
    """The ordinary parameter that a wrapper adapts, as its module sees it during a call."""
    deltas = [wrapper.get_delta_weight(lora.name) for lora in active_adapters(wrapper)]
    return wrapper.get_param() + sum(deltas)
