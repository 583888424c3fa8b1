"""Reads transformers' stacked experts, and PEFT's adapters on them."""

from collections.abc import Mapping
from inspect import isfunction
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from fp8lora.interop.lora import active_adapters
from fp8lora.interop.modules import is_observed
from fp8lora.ops.elementwise.fused_reference import GELU_TANH, SILU, Activation
from fp8lora.ops.experts.layer import Settings

GATE_UP, DOWN = "gate_up_proj", "down_proj"
# Each stack, and the matrices that lie one below another in an expert of it.
STACKS = {GATE_UP: 2, DOWN: 1}
TARGET_PARAMETERS = [f"experts.{name}" for name in STACKS]  # as PEFT takes them

ACTIVATIONS: dict[Any, Activation] = {
    nn.functional.silu: SILU,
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


def _activation_of(module: Any) -> Any:
    activation = getattr(module, "act_fn", None)
    return ACTIVATIONS.get(activation if isfunction(activation) else type(activation))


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
        "have an activation other than SiLU or GELU's tanh form": _activation_of(module) is None,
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


def has_fp8_experts(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), Choice)


def stored_tensors(module: Any) -> list[Tensor]:
    """As `Experts` takes them, of a module that has FP8 experts."""
    gate_up, down = module.gate_up_proj, module.down_proj
    return [gate_up.qdata, gate_up.scale, down.qdata, down.scale]


def settings_of(module: Any) -> Settings:
    gate_up, activation = module.gate_up_proj, list(_activation_of(module))
    modes = gate_up.activations, gate_up.backward, gate_up.activation_bound
    return Settings(gate_up.block_size, module.down_proj.block_size, activation, *modes)


def why_not_fused(module: Any) -> str | None:
    """What has been changed in a module with FP8 experts, so that it must run itself."""
    is_watched = isinstance(module.act_fn, nn.Module) and is_observed(module.act_fn)
    if is_watched or "_apply_gate" in vars(module):
        return "their activation has a hook or a replaced forward"
    return why_not_plain(module)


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


def stack_gemms(wrappers: Mapping[str, Any]) -> list[list[Any]]:
    """What `PackedAdapters` takes for each stack."""
    return [[wrappers[name]] if name in wrappers else [] for name in STACKS]


def adapts_stack(layer: Any) -> bool:
    return isinstance(layer, ParamWrapper) and layer.get_param().dim() == 3


def expert_wrappers(model: nn.Module) -> list[Any]:
    return list(filter(adapts_stack, model.modules()))


def adapted_weight(wrapper: Any) -> Tensor:
    """The ordinary parameter that a wrapper adapts, as its module sees it during a call."""
    deltas = [wrapper.get_delta_weight(lora.name) for lora in active_adapters(wrapper)]
    return wrapper.get_param() + sum(deltas)
