"""Our attention inside a stock transformers layer, and the model's own inside a fused one."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..ops.attention import attention, is_fastest
from ..ops.segments import Segments

SEGMENTS = "fp8lora_segments"  # the keyword under which a model hands them down to its layers
_NAME = "fp8lora_packed"


@contextmanager
def packed_attention(model: Any) -> Iterator[None]:
    """Must also cover the backward pass, in which gradient checkpointing runs attention again."""
    AttentionInterface.register(_NAME, _attend_packed)
    previous = model.config._attn_implementation
    model.set_attn_implementation(_NAME)
    try:
        if model.config._attn_implementation != _NAME:
            raise RuntimeError(f"{type(model).__name__} would not change its attention function")
        yield
    finally:
        model.set_attn_implementation(previous)


def _attend_packed(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, row, dim]` in, `[1, row, heads, dim]` out."""
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attention(q, k, v, kwargs[SEGMENTS], scaling, sliding_window).unsqueeze(0), None


@functools.lru_cache(maxsize=1024)
def _whole_rows(batch: int, length: int, device: torch.device) -> Segments:
    return Segments([length] * batch, [None] * batch, device)


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """What the stock `module` does between its rotary and its output projection.

    Tensors are `[batch, length, heads, dim]`. `options` are the keywords that it would be given.
    """
    mask = options.pop("attention_mask", None)
    keys, values = k.transpose(1, 2), v.transpose(1, 2)
    # transformers renamed the argument, and began to pass the others on to the cache.
    old_style, cache = options.pop("past_key_values", None), options.pop("cache", None)
    if cache is not None:
        keys, values = cache.update(keys, values, module.layer_idx, kwargs=options)
    elif old_style is not None:
        keys, values = old_style.update(keys, values, module.layer_idx)
    modeling = sys.modules[type(module).__module__]
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
        module.config._attn_implementation, modeling.eager_attention_forward
    )
    dropout = module.attention_dropout if module.training else 0.0

    batch, length = q.shape[:2]
    is_plain = function is sdpa_attention_forward and mask is None and not dropout
    is_causal = module.is_causal and options.get("is_causal") is not False
    if is_plain and is_causal and keys.shape[2] == length > 1 and is_fastest(q):
        rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return attention(*rows, _whole_rows(batch, length, q.device), module.scaling).view_as(q)
    options |= {"dropout": dropout, "scaling": module.scaling}
    return function(module, q.transpose(1, 2), keys, values, mask, **options)[0]
