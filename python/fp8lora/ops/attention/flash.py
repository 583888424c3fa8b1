"""Others' kernels for variable-length causal attention: vLLM's FlashAttention 3, and torch's.

They take `[tokens, heads, dim]` with the keys gathered. A forward returns the output and each
softmax's log-sum-exp, `[heads, queries]`.
"""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import say_once

aten = torch.ops.aten

# By head size. Told of at least this many queries, it always takes keys in blocks of one size, and
# so adds in one order. At other head sizes, that depends on whether the keys are paged.
FLASH3_FEWEST_QUERIES = {64: 65, 128: 2, 256: 2}

_FIXED = {
    "is_causal": True,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "is_rotary_interleaved": True,
    "num_splits": 1,  # so that a token's result does not depend on its batch
    "sm_margin": 0,
    "cp_world_size": 1,
    "cp_rank": 0,
}


@functools.cache
def flash3() -> tuple[Callable[..., list[Tensor]], dict[str, Any]] | None:
    """Its op, and that op's arguments in order, as far as they never change.

    It loads the kernels alone: importing vLLM takes seconds, and changes torch's settings.
    """
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        return None
    for library in Path(spec.origin).parent.glob("vllm_flash_attn/_vllm_fa3_C*.so"):
        try:
            torch.ops.load_library(str(library))
            forward = torch.ops._vllm_fa3_C.fwd.default
        except (OSError, AttributeError) as error:
            say_once(f"vLLM's FlashAttention 3 does not load, so torch's slower one runs: {error}")
        else:  # each release adds optional tensors, and the schema gives none of them a default
            return forward, dict.fromkeys(a.name for a in forward._schema.arguments) | _FIXED
    return None


def fastest_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """On Hopper."""
    if flash3() is None:
        # cuDNN builds a plan for each new shape, so it takes only what torch would give it anyway.
        if segments.is_rows and window is None and torch.backends.cuda.cudnn_sdp_enabled():
            return _cudnn_forward(q, k, v, segments, scale)
        return torch_forward(q, k, v, segments, scale, window)
    keys = {"k": k, "v": v, "cu_seqlens_k": segments.key_starts, "max_seqlen_k": segments.most_keys}
    if window is not None:
        keys |= {"window_size_left": window - 1, "window_size_right": 0}
    return flash3_forward(q, segments.query_starts, segments.most_queries, scale, keys)


def flash3_forward(
    q: Tensor, starts: Tensor, most_queries: int, scale: float, keys: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    found = flash3()
    assert found is not None
    forward, fixed = found
    queries = {"q": q, "cu_seqlens_q": starts, "softmax_scale": scale}
    queries["max_seqlen_q"] = max(most_queries, FLASH3_FEWEST_QUERIES.get(q.shape[2], 1))
    out, lse, *_ = forward(*(fixed | queries | keys).values())
    return out, lse


def _cudnn_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float
) -> tuple[Tensor, Tensor]:
    if segments.most_queries == 1:  # which cuDNN refuses
        return torch_forward(q, k, v, segments, scale, None)
    rows = (x.unflatten(0, (-1, segments.most_queries)).transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
        *rows, None, compute_log_sumexp=True, is_causal=True, scale=scale
    )
    return out.transpose(1, 2).reshape(q.shape), lse.transpose(0, 1).flatten(1).contiguous()


def _torch_arguments(segments: Segments, scale: float, window: int | None) -> dict[str, Any]:
    return {
        "cum_seq_q": segments.query_starts,
        "cum_seq_k": segments.key_starts,
        "max_q": segments.most_queries,
        "max_k": segments.most_keys,
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": scale,
        "window_size_left": None if window is None else window - 1,
        "window_size_right": None if window is None else 0,
    }


def torch_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    options = _torch_arguments(segments, scale, window)
    return aten._flash_attention_forward.default(q, k, v, return_debug_mask=False, **options)[:2]


def torch_backward(
    d_out: Tensor, *saved: Tensor, segments: Segments, scale: float, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`saved` is `q`, `k`, `v` and the forward's results."""
    no_dropout = d_out.new_empty(2, dtype=torch.uint64)
    options = _torch_arguments(segments, scale, window) | dict.fromkeys(
        ("rng_state", "unused"), no_dropout
    )
    return aten._flash_attention_backward.default(d_out, *saved, **options)
