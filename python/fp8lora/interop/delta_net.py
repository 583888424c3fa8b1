"""transformers' gated delta net: how its layer calls it, and its forward on a packed row."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fp8lora.interop.attention import SEGMENTS
from fp8lora.interop.delta_rule import interleaving_of, logits_of, mix, qkv_widths, reaching_back
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta import convolution


@contextmanager
def packed_delta_nets(nets: Iterable[nn.Module]) -> Iterator[None]:
    """Must also cover the backward pass, in which gradient checkpointing runs them again."""
    stock: dict[nn.Module, type] = {net: type(net) for net in nets}
    try:
        for net, cls in stock.items():
            net.__class__ = _packed_class(cls)  # `train()` may discard an instance's `forward`.
        yield
    finally:
        for net, cls in stock.items():
            net.__class__ = cls


@functools.cache
def _packed_class(stock: type) -> type:
    return type(stock.__name__, (stock,), {"forward": _forward, "__module__": stock.__module__})


def stock_class(net: nn.Module) -> type:
    """Its class outside `packed_delta_nets`."""
    cls = type(net)
    return cls.__base__ if cls.forward is _forward and cls.__base__ else cls


def call(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    """As its layer would, given that layer's keywords."""
    del options["position_embeddings"]
    options.pop("position_ids", None)
    if "past_key_values" in options:  # transformers renamed both
        options["cache_params"] = options.pop("past_key_values")
    return net(hidden_states=x, **options)


def _forward(net: Any, /, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """For a layer that has no plan. `[1, row, hidden]` in and out."""
    segments, x = kwargs[SEGMENTS], hidden_states[0]
    qkv, gates = reaching_back(net, functools.partial(_convolved, net), x, segments)
    mixed = mix(net, qkv.split(qkv_widths(net), dim=1), logits_of(net, x), segments)
    normed = net.norm(mixed.reshape(-1, net.head_v_dim), gates.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(1, *gates.shape))


def _convolved(net: Any, x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """Q, K and V, and the output's gates."""
    if runs := interleaving_of(net):
        projected, gates = runs.apart(net.in_proj_qkvz(x)).split([net.conv_dim, net.value_dim], 1)
    else:
        projected, gates = net.in_proj_qkv(x), net.in_proj_z(x)
    return convolution.reference(projected, net.conv1d.weight.squeeze(1), segments), gates
