"""transformers' gated delta net: how its layer calls it, and its forward on a packed row."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8lora.interop.attention import SEGMENTS
from fp8lora.interop.delta_rule import interleaving_of, logits_of, mix, qkv_widths, reaching_back
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta import convolution


def call(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    """As its layer would, given that layer's keywords."""
    del options["position_embeddings"]
    options.pop("position_ids", None)
    if "past_key_values" in options:  # transformers renamed both
        options["cache_params"] = options.pop("past_key_values")
    return net(hidden_states=x, **options)


def forward(net: Any, /, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """For a layer that has no plan. `[1, row, hidden]` in and out."""
    segments, x = kwargs[SEGMENTS], hidden_states[0]
    *qkv, gates = reaching_back(net, partial(_convolved, net), x, segments)
    mixed = mix(net, qkv, logits_of(net, x), segments)
    normed = net.norm(mixed.reshape(-1, net.head_v_dim), gates.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(1, *gates.shape))


def _convolved(net: Any, x: Tensor, segments: Segments) -> Sequence[Tensor]:
    """Q, K, V and the output's gates."""
    if runs := interleaving_of(net):
        projected = runs.apart(net.in_proj_qkvz(x))
    else:
        projected = torch.cat([net.in_proj_qkv(x), net.in_proj_z(x)], dim=1)
    return convolution.with_gradient(projected, net.conv1d.weight[:, 0], segments, qkv_widths(net))
