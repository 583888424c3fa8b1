"""Runs a stock transformers decoder layer on the fused blocks, leaving its modules in place."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.backend import say_once
from ..tensor import FP8Tensor
from .adapters import active_adapters, drops_out, is_observed, pack_adapters, why_not_packable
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


def family(module: nn.Module, role: str) -> str | None:
    """`"Llama"` for transformers' own `Llama<role>`, and so on."""
    name = type(module).__name__.removesuffix(role)
    is_stock = type(module).__module__.startswith("transformers.models.")
    return name if is_stock and name in FAMILIES else None


def _groups(layer: Any) -> list[list[Any]]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _base(linear: Any) -> Any:
    return linear.base_layer if isinstance(linear, FP8LoRALinear) else linear


def _is_watched(module: nn.Module) -> bool:
    """As `is_observed`, but for transformers' own hook, which only `output_attentions` needs."""
    if not is_observed(module):
        return False
    hooks = [getattr(hook, "__name__", "") for hook in module._forward_hooks.values()]
    others = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return hooks != ["output_capturing_hook"] or bool(others) or "forward" in module.__dict__


def _obstacle(layer: Any, x: Tensor, cos: Tensor) -> str | None:
    """Why this call must go through the layer's modules one by one."""
    if any(_is_watched(module) for module in layer.modules() if module is not layer):
        return "a module inside it has a hook"
    if layer.self_attn.config.hidden_act != "silu":
        return "its activation is not SiLU"
    frozen = [module.weight for module in _norms(layer)]
    for group in _groups(layer):
        bases = [_base(linear) for linear in group]
        if not all(isinstance(b, FP8Linear) and isinstance(b.weight, FP8Tensor) for b in bases):
            return "not all of its projections are FP8"
        if not share_quantized_input([base.weight for base in bases]):
            return "its projections are quantized differently"
        frozen += [base.bias for base in bases if base.bias is not None]
        for linear in group:
            if reason := why_not_packable(linear):
                return reason
            if any(drops_out(linear, name) for name in active_adapters(linear)):
                return "LoRA dropout gives each projection its own input"
    if any(parameter.requires_grad for parameter in frozen):
        return "its norms or biases are being trained"
    dtypes = {x.dtype, cos.dtype, *(parameter.dtype for parameter in frozen)}
    if torch.is_autocast_enabled(x.device.type):
        dtypes.add(torch.get_autocast_dtype(x.device.type))
    if len(dtypes) > 1 or (x.is_cuda and x.dtype != torch.bfloat16):
        return "it does not run wholly in bfloat16"
    return None


def _norms(layer: Any) -> list[Any]:
    attention = layer.self_attn
    heads = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    return [layer.input_layernorm, layer.post_attention_layernorm, *heads]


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


def forward(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for the layer's `forward`. The compiler fuses the stock one by itself."""
    x, attention = hidden_states, layer.self_attn
    wants_attentions = kwargs.get("output_attentions", attention.config.output_attentions)
    if torch.compiler.is_compiling() or args or wants_attentions:
        return type(layer).forward(layer, x, *args, **kwargs)
    if reason := _obstacle(layer, x, kwargs["position_embeddings"][0]):
        say_once(f"a decoder layer runs unfused, and slower, because {reason}.")
        return type(layer).forward(layer, x, **kwargs)

    groups = _groups(layer)
    qkv_proj, o_proj, gate_up_proj, down_proj = (
        Projection.of([_base(linear) for linear in group]) for group in groups
    )
    qkv, o, gate_up, down = (Adapter(*pack_adapters(group, x.dtype)) for group in groups)
    first, second, *heads = (Norm(norm.weight, norm.variance_epsilon) for norm in _norms(layer))
    cos, sin = kwargs.pop("position_embeddings")
    q_norm, k_norm = (head.weight for head in heads) if heads else (None, None)
    q_heads = attention.q_proj.out_features // attention.head_dim
    rotary = Rotary(cos, sin, q_norm, k_norm, heads[0].eps if heads else 0.0, q_heads)

    q, k, v, x = BeforeAttention.apply(x, *qkv, first, qkv_proj, rotary)
    attended = _attend(attention, q, k, v, kwargs).flatten(2).flatten(0, 1)
    projections, adapters = (o_proj, gate_up_proj, down_proj), (o, gate_up, down)
    return after_attention(attended, x.flatten(0, 1), second, projections, adapters).view_as(x)
