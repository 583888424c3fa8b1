"""Attention over a packed row, plugged into transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import AttentionInterface

from fp8lora.rollout.transformers import ANY_SHAPE_ATTENTION
from fp8lora.training.passes import Packing

_NAME = "fp8lora_packed"

# Families whose tokens meet only in plain causal attention. Each is tested against its own forward.
PACKABLE_MODEL_TYPES = ("gemma", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")


def why_not_packable(config: Any, longest: int) -> str | None:
    """Why sequences of up to `longest` tokens cannot share a row in this model, if they cannot."""
    if config.model_type not in PACKABLE_MODEL_TYPES:
        return f"packing is not known to be right for {config.model_type} models"
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if window and window < longest and "sliding_attention" in layer_types:
        return f"sequences can outgrow the model's sliding window of {window} tokens"
    return None


@contextmanager
def packed_attention(model: Any) -> Iterator[None]:
    """Must also cover the backward pass, in which gradient checkpointing runs attention again."""
    AttentionInterface.register(_NAME, _attend)
    previous = model.config._attn_implementation
    model.set_attn_implementation(_NAME)
    try:
        if model.config._attn_implementation != _NAME:
            raise RuntimeError(f"{type(model).__name__} would not change its attention function")
        yield
    finally:
        model.set_attn_implementation(previous)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    fp8lora_packing: Packing,
    dropout: float = 0.0,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, row, head_dim]` in, `[1, row, heads, head_dim]` out."""
    sequences = fp8lora_packing.sequences

    def unpack(states: Tensor) -> Tensor:
        by_token = states.squeeze(0).transpose(0, 1)
        return (
            by_token.index_select(0, sequences.flatten())
            .unflatten(0, sequences.shape)
            .transpose(1, 2)
        )

    with sdpa_kernel(ANY_SHAPE_ATTENTION):
        output = F.scaled_dot_product_attention(
            unpack(query),
            unpack(key),
            unpack(value),
            dropout_p=dropout,
            is_causal=True,
            scale=scaling,
            enable_gqa=query.shape[1] != key.shape[1],
        )
    by_token = output.transpose(1, 2).flatten(0, 1)
    return by_token.index_select(0, fp8lora_packing.places).unsqueeze(0), None
