"""Variable-length causal attention, forward and backward, beside torch's. Microseconds."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from kernel_timing import print_table
from shapes import MODELS, Model
from torch.nn.attention import SDPBackend, sdpa_kernel
from train_step import kernel_ms

from fp8lora.ops.attention import causal, flash
from fp8lora.ops.attention.segments import Segments

CALLS = 10
# Each segment's length, and its parent.
ROWS = {
    "4 x 2048": ([2048] * 4, [None] * 4),
    "1 x 16384": ([16384], [None]),
    "5 uneven, 8200 in all": ([4100, 2300, 1000, 500, 300], [None] * 5),
    "2 x (256 + 8 x 511)": (([256] + [511] * 8) * 2, [None, *[0] * 8, None, *[9] * 8]),
}


def microseconds(call: Callable[[], object]) -> float:
    """Of kernels alone: autograd keeps these from being captured in a graph."""
    call()
    return 1000 * kernel_ms(lambda: [call() for _ in range(CALLS)], listed=False) / CALLS


def torch_flash(q, k, v, segments, scale):
    if segments.shares_keys:
        k, v = (x.index_select(0, segments.keys_from_tokens.rows) for x in (k, v))
    return flash.torch_forward(q, k, v, segments, scale, None)[0]


def cudnn(q, k, v, segments, scale):
    rows = (x.unflatten(0, (len(segments.query_counts), -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*rows, is_causal=True, enable_gqa=True)


def measure(shape: Model, segments: Segments) -> dict[str, float]:
    tokens = sum(segments.query_counts)
    inputs = [
        torch.randn(tokens, heads, shape.head_dim, device="cuda").bfloat16().requires_grad_()
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    ]
    times = {}
    for name, attend in (("ours", causal.attention), ("torch", torch_flash), ("cuDNN", cudnn)):
        if attend is cudnn and len({*segments.query_counts, *segments.key_counts}) > 1:
            times |= {f"{name} forward": torch.nan, f"{name} backward": torch.nan}
            continue
        forward = partial(attend, *inputs, segments, shape.head_dim**-0.5)
        out = forward()
        backward = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), True)
        times[f"{name} forward"] = microseconds(forward)
        times[f"{name} backward"] = microseconds(backward)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["qwen3-8b", "llama-3.2-1b"])
    models = parser.parse_args().models
    print(torch.cuda.get_device_name(), "with" if flash.flash3() else "without", "FlashAttention 3")
    for model in models:
        rows = {name: Segments(*row, torch.device("cuda")) for name, row in ROWS.items()}
        print_table(model, {name: measure(MODELS[model], row) for name, row in rows.items()}, 0)


if __name__ == "__main__":
    main()
