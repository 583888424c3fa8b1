"""Our attention inside a stock transformers layer, and the model's own inside a fused one."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fp8lora.ops.attention import fp8_cache
from fp8lora.ops.attention.causal import attention, has_kernel
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import is_capturing

SEGMENTS = "fp8lora_segments"  # the keyword under which a model hands them down to its layers
ROUNDS_KEYS = "fp8lora_rounds_keys"  # marks a stock attention module whose cache is FP8
PADDING = "conv_mask"  # Qwen4's keyword for the padding mask. Its `attention_mask` counts tokens
_NAME = "fp8lora_packed"


@contextmanager
def packed_attention(model: Any) -> Iterator[None]:
    """Must also cover the backward pass, in which gradient checkpointing runs attention again."""
    AttentionInterface.register(_NAME, _attend_packed)
    decoder = model.get_decoder()  # A tower may not support the text model's attention.
    previous = decoder.config._attn_implementation
    decoder.set_attn_implementation(_NAME)
    try:
        if decoder.config._attn_implementation != _NAME:
            raise RuntimeError(f"{type(model).__name__} would not change its attention function")
        yield
    finally:
        decoder.set_attn_implementation(previous)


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
    return attention(q, k, v, kwargs[SEGMENTS], scaling, sliding_window, module)[None], None


def segments_of(module: Any, x: Tensor, batch: int, options: dict[str, Any]) -> Segments | None:
    """How our attention would see a call to the stock `module`, if it should take the call.

    `x [tokens, hidden]` holds `batch` rows.
    """
    if SEGMENTS in options:
        return options[SEGMENTS]
    if has_cache(options):
        return None
    drops_out = module.training and module.attention_dropout
    is_causal = module.is_causal and options.get("is_causal") is not False
    if _chosen(module) is not sdpa_attention_forward or drops_out or not is_causal:
        return None
    if not has_kernel(x, module.head_dim):
        return None
    mask, window = options.get("attention_mask"), options.get("sliding_window")
    is_plain = mask is None or _is_window_alone(mask, window, len(x) // batch)
    return rows_of(x, batch) if is_plain else None


def rotary_by_length(model: Any) -> str | None:
    """The kind of its rotary embedding, if every angle changes once a sequence is long enough."""
    rope = model.get_decoder().rotary_emb.rope_type  # or one for each type of layer
    kinds = [rope] if isinstance(rope, str) else rope.values()
    return next((kind for kind in kinds if kind in ("dynamic", "longrope")), None)


def has_cache(options: dict[str, Any]) -> bool:
    """transformers renamed the argument."""
    return options.get("past_key_values") is not None or options.get("cache") is not None


class _RoundingCache:
    """The cache is where a stock attention lets anyone at its keys and values."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        k, v = (fp8_cache.reference_rounded(x.detach()) + (x - x.detach()) for x in (k, v))
        return (k, v) if self._inner is None else self._inner.update(k, v, *args, **kwargs)


def with_any_rounding(layer: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords with which a stock decoder layer rounds as its plan would."""
    if not any(hasattr(child, ROUNDS_KEYS) for child in layer.children()):
        return options
    name = "cache" if "cache" in options else "past_key_values"
    return options | {name: _RoundingCache(options.get(name))}


def rows_of(x: Tensor, batch: int) -> Segments:
    return _rows(batch, len(x) // batch, x.device)


_rows = functools.lru_cache(maxsize=1024)(Segments.rows)
# Reading a mask waits for the device, so it is done once for all the layers of a pass.
_verdicts = WeakIdKeyDictionary()


def _is_window_alone(mask: Any, window: int | None, length: int) -> bool:
    """transformers spells a sliding window out as a mask, even where there is no padding."""
    if not window or type(mask) is not Tensor or mask.dtype != torch.bool:
        return False
    if mask.shape[2:] != (length, length) or is_capturing(mask):
        return False
    question = window, None if mask.is_inference() else mask._version
    verdicts = _verdicts.setdefault(mask, {})
    if question not in verdicts:
        band = mask.new_ones(length, length).tril_().triu_(1 - window)
        verdicts[question] = torch.equal(mask, band.expand_as(mask))
    return verdicts[question]


def _chosen(module: Any) -> Any:
    modeling = sys.modules[type(module).__module__]
    name = module.config._attn_implementation
    return modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, modeling.eager_attention_forward)


def attend(
    module: Any, q: Tensor, kv: tuple[Tensor, Tensor] | None, options: dict[str, Any], lends: bool
) -> Tensor:
    """What the stock `module` does between its rotary and its output projection.

    Tensors are `[batch, length, heads, dim]`. `options` are the keywords that it would be given.
    With no `kv`, it takes those of the last layer of its type that `lends` its own.
    """
    mask, shared = options.pop("attention_mask", None), options.pop("shared_kv_states", None)
    # transformers renamed the argument, and began to pass the others on to the cache.
    old_style, cache = options.pop("past_key_values", None), options.pop("cache", None)
    if kv is None:
        keys, values = shared[module.layer_type]
    else:
        keys, values = (x.transpose(1, 2) for x in kv)
        if cache is not None:
            keys, values = cache.update(keys, values, module.layer_idx, kwargs=options)
        elif old_style is not None:
            keys, values = old_style.update(keys, values, module.layer_idx)
    if lends:
        shared[module.layer_type] = keys, values
    options |= {
        "dropout": module.attention_dropout if module.training else 0.0,
        "scaling": module.scaling,
    }
    return _chosen(module)(module, q.transpose(1, 2), keys, values, mask, **options)[0]
