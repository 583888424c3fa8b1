"""The forward of variable-length causal attention: vLLM's FlashAttention 3, or else torch's.

Both take `[tokens, heads, dim]` with the keys gathered, and return the output and each softmax's
log-sum-exp, `[heads, queries]`.
"""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .backend import say_once
from .segments import Segments


@functools.cache
def flash3() -> Callable[..., list[Tensor]] | None:
    """Loads the kernels alone. Importing vLLM takes seconds, and changes torch's settings."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        return None
    for library in Path(spec.origin).parent.glob("vllm_flash_attn/_vllm_fa3_C*.so"):
        try:
            torch.ops.load_library(str(library))
            return torch.ops._vllm_fa3_C.fwd.default
        except (OSError, AttributeError) as error:
            say_once(f"vLLM's FlashAttention 3 does not load, so torch's slower one runs: {error}")
    return None


def torch_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """Differentiable, by torch's own backward."""
    out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
        q,
        k,
        v,
        segments.query_starts,
        segments.key_starts,
        segments.most_queries,
        segments.most_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )
    return out, lse


def hopper_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """The fastest that is installed."""
    forward = flash3()
    if forward is None:
        return torch_forward(q, k, v, segments, scale, window)
    # Each release adds optional tensors, and the schema gives none of them a default.
    absent = dict.fromkeys(argument.name for argument in forward._schema.arguments)  # type: ignore[attr-defined]
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": segments.query_starts,
        "cu_seqlens_k": segments.key_starts,
        "max_seqlen_q": segments.most_queries,
        "max_seqlen_k": segments.most_keys,
        "softmax_scale": scale,
        "is_causal": True,
        "window_size_left": -1 if window is None else window - 1,
        "window_size_right": -1 if window is None else 0,
        "softcap": 0.0,
        "is_rotary_interleaved": True,
        "num_splits": 1,  # so that a token's result does not depend on its batch
        "sm_margin": 0,
        "cp_world_size": 1,
        "cp_rank": 0,
    }
    out, lse, *_ = forward(*(absent | arguments).values())
    return out, lse
