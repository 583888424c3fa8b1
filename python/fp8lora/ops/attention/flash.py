"""torch's FlashAttention 2, for the heads and the GPUs that our kernels do not take.

It takes `[tokens, heads, dim]` with the keys gathered. The forward returns the output and each
softmax's log-sum-exp, `[heads, queries]`.
"""

from typing import Any

import torch
from torch import Tensor

from fp8lora.ops.attention.segments import Segments

aten = torch.ops.aten

WIDEST_HEAD = 256


def has_kernel(q: Tensor) -> bool:
    if not (q.is_cuda and q.itemsize == 2 and q.shape[2] % 8 == 0 and q.shape[2] <= WIDEST_HEAD):
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _arguments(segments: Segments, scale: float, window: int | None) -> dict[str, Any]:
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


def forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    options = _arguments(segments, scale, window)
    return aten._flash_attention_forward.default(q, k, v, return_debug_mask=False, **options)[:2]


def backward(
    d_out: Tensor, *saved: Tensor, segments: Segments, scale: float, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`saved` is `q`, `k`, `v` and the forward's results."""
    no_dropout = d_out.new_empty(2, dtype=torch.uint64)
    options = _arguments(segments, scale, window) | dict.fromkeys(
        ("rng_state", "unused"), no_dropout
    )
    return aten._flash_attention_backward.default(d_out, *saved, **options)
