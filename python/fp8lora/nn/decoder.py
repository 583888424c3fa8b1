"""Runs a stock transformers decoder layer on the fused blocks, leaving its modules in place."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.backend import say_once
from ..ops.packing import Group, pack
from ..tensor import FP8Tensor
from .adapters import (
    active_adapters,
    adapter_group,
    child,
    drops_out,
    is_observed,
    why_not_packable,
)
from .blocks import BeforeAttention, Norm, Rotary, after_attention
from .linear import FP8Linear, FP8LoRALinear
from .projection import Adapter, Projection
from .storage import share_quantized_input

# These differ only in what the attention is told of its window; head norms and biases are found.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Llama": lambda attention: {},
    "Mistral": lambda attention: {"sliding_window": attention.config.sliding_window},
    "Qwen2": lambda attention: {"sliding_window": attention.sliding_window},
    "Qwen3": lambda attention: {"sliding_window": attention.sliding_window},
}

_PROJECTIONS = (
    ("self_attn", ("q_proj", "k_proj", "v_proj")),
    ("self_attn", ("o_proj",)),
    ("mlp", ("gate_proj", "up_proj")),
    ("mlp", ("down_proj",)),
)


def family(module: nn.Module, role: str) -> str | None:
    """`"Llama"` for transformers' own `Llama<role>`, and so on."""
    name = type(module).__name__.removesuffix(role)
    is_stock = type(module).__module__.startswith("transformers.models.")
    return name if is_stock and name in FAMILIES else None


_NEVER_CALLED = (nn.ModuleDict, nn.ParameterDict)


class _Unfusable(Exception):
    """Says why a call must go through the layer's modules one by one."""


class _Parts(NamedTuple):
    """What the blocks need of a layer. It is read at every call, since users change layers."""

    projections: Sequence[Projection]  # Q/K/V, output, gate/up, down
    adapters: Sequence[Group]
    norms: list[Norm]  # before attention, before the MLP, then Q's and K's if there are any


def _check_unobserved(layer: nn.Module) -> None:
    """transformers' own recording hook is no obstacle: only `output_attentions` needs it."""
    modules: list[Any] = list(layer._modules.values())
    for module in modules:  # it grows; `layer.modules()` takes several times as long
        modules += module._modules.values()
        if type(module) not in _NEVER_CALLED and is_observed(module):
            kinds = ("_forward", "_forward_pre", "_backward", "_backward_pre")
            hooks = [hook for kind in kinds for hook in getattr(module, f"{kind}_hooks").values()]
            names = [getattr(hook, "__name__", "") for hook in hooks]
            if names != ["output_capturing_hook"] or "forward" in vars(module):
                raise _Unfusable("a module inside it has a hook")


def _read_projection(linears: list[Any], frozen: list[Tensor]) -> tuple[Projection, Group]:
    weights, biases = [], []
    active = [active_adapters(linear) for linear in linears]
    for linear, names in zip(linears, active, strict=True):
        if isinstance(linear, FP8LoRALinear):
            if reason := why_not_packable(linear, names):
                raise _Unfusable(reason)
            if any(drops_out(linear, name) for name in names):
                raise _Unfusable("LoRA dropout gives each projection its own input")
            linear = child(linear, "base_layer")
        if not (isinstance(linear, FP8Linear) and isinstance(weight := linear.weight, FP8Tensor)):
            raise _Unfusable("not all of its projections are FP8")
        weights.append(weight)
        if (bias := linear.bias) is not None:
            biases.append(bias)
    if not share_quantized_input(weights) or len(biases) not in (0, len(weights)):
        raise _Unfusable("projections that share an input differ in quantization or bias")
    frozen += biases
    return Projection(weights, biases), adapter_group(linears, active)


def _read(layer: Any, x: Tensor, cos: Tensor) -> _Parts:
    if type(x) is not Tensor:
        raise _Unfusable(f"its input is a {type(x).__name__}")
    _check_unobserved(layer)
    attention = layer.self_attn
    if attention.config.hidden_act != "silu":
        raise _Unfusable("its activation is not SiLU")
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    if "q_norm" in attention._modules:
        norms += [attention.q_norm, attention.k_norm]
    if not all(family(norm, "RMSNorm") for norm in norms):
        raise _Unfusable("its norms have been wrapped or replaced")

    groups = [[child(layer, block, name) for name in names] for block, names in _PROJECTIONS]
    frozen = [norm.weight for norm in norms]
    projections, adapters = zip(*(_read_projection(group, frozen) for group in groups), strict=True)
    if any(parameter.requires_grad for parameter in frozen):
        raise _Unfusable("its norms or biases are being trained")
    dtypes = {x.dtype, cos.dtype, *(parameter.dtype for parameter in frozen)}
    if torch.is_autocast_enabled(x.device.type):
        dtypes.add(torch.get_autocast_dtype(x.device.type))
    if len(dtypes) > 1 or (x.is_cuda and x.dtype != torch.bfloat16):
        raise _Unfusable("it does not run wholly in bfloat16")
    return _Parts(projections, adapters, [Norm(n.weight, n.variance_epsilon) for n in norms])


def _attend(attention: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """`[batch, length, heads, dim]` in and out, through whichever attention the model uses."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    mask = kwargs.pop("attention_mask", None)
    # transformers renamed the argument, and began to pass the others on to the cache.
    old_style, cache = kwargs.pop("past_key_values", None), kwargs.pop("cache", None)
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, kwargs=kwargs)
    elif old_style is not None:
        k, v = old_style.update(k, v, attention.layer_idx)
    modeling = sys.modules[type(attention).__module__]
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, modeling.eager_attention_forward
    )
    options = FAMILIES[type(attention).__name__.removesuffix("Attention")](attention) | kwargs
    dropout = attention.attention_dropout if attention.training else 0.0
    return function(
        attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **options
    )[0]


def _run(attention: Any, parts: _Parts, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
    qkv_proj, o_proj, gate_up_proj, down_proj = parts.projections
    qkv, o, gate_up, down = (Adapter(*pair) for pair in pack(parts.adapters, x.dtype))
    first, second, *heads = parts.norms
    cos, sin = kwargs.pop("position_embeddings")
    q_norm, k_norm = (head.weight for head in heads) if heads else (None, None)
    q_heads = attention.q_proj.out_features // attention.head_dim
    rotary = Rotary(cos, sin, q_norm, k_norm, heads[0].eps if heads else 0.0, q_heads)

    q, k, v, x = BeforeAttention.apply(x, *qkv, first, qkv_proj, rotary)
    attended = _attend(attention, q, k, v, kwargs).reshape(-1, q_heads * attention.head_dim)
    projections, adapters = (o_proj, gate_up_proj, down_proj), (o, gate_up, down)
    return after_attention(attended, x.flatten(0, 1), second, projections, adapters).view_as(x)


@functools.cache
def fused_class(stock: Any) -> type:
    """A subclass, rather than an instance's `forward`, so that transformers checkpoints it."""

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        attention = self.self_attn
        wants_attentions = kwargs.get("output_attentions", attention.config.output_attentions)
        # The compiler fuses the stock layer by itself.
        if not (torch.compiler.is_compiling() or args or wants_attentions):
            try:
                parts = _read(self, hidden_states, kwargs["position_embeddings"][0])
            except _Unfusable as reason:
                say_once(f"a decoder layer runs unfused, and slower, because {reason}.")
            else:
                return _run(attention, parts, hidden_states, kwargs)
        return stock.forward(self, hidden_states, *args, **kwargs)

    # It keeps its name, by which FSDP and accelerate find the layers to wrap.
    return type(stock.__name__, (stock,), {"forward": forward, "__module__": __name__})
