"""Causal attention on random heads, beside the strongest peers. Microseconds.

FlashAttention 3 is vLLM's build, which has no backward, and is left out where vLLM is absent.
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from kernel_timing import copies_to_outgrow_l2, microseconds, print_table
from shapes import MODELS, Model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from train_step import kernel_ms

from fp8lora.ops.attention import causal, flash, fp8_cache, paged
from fp8lora.ops.attention.segments import Segments

CALLS, PAGE = 10, 16
# Each segment's length, and its parent.
ROWS = {
    "4 x 2048": ([2048] * 4, [None] * 4),
    "1 x 16384": ([16384], [None]),
    "5 uneven, 8200 in all": ([4100, 2300, 1000, 500, 300], [None] * 5),
    "2 x (256 + 8 x 511)": (([256] + [511] * 8) * 2, [None, *[0] * 8, None, *[9] * 8]),
}
# Sequences, their keys, and how many of those each group of 8 shares.
STEPS = [
    (8, 512, 0),
    (64, 384, 0),
    (64, 640, 256),
    (1, 16000, 0),
    (8, 16000, 0),
    (64, 3400, 0),
    (256, 700, 0),
    (64, 8320, 8192),
]


def vllms_flash3() -> Callable[..., Tensor] | None:
    if importlib.util.find_spec("vllm") is None:
        return None
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return partial(flash_attn_varlen_func, causal=True, fa_version=3)


def kernel_microseconds(call: Callable[[], object]) -> float:
    """Autograd keeps these from being captured in a graph."""
    call()
    return 1000 * kernel_ms(lambda: [call() for _ in range(CALLS)], listed=False) / CALLS


def gathered(k: Tensor, v: Tensor, segments: Segments) -> list[Tensor]:
    rows = segments.keys_from_tokens.rows
    return [x.index_select(0, rows) if segments.shares_keys else x for x in (k, v)]


def flash2(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    return flash.forward(q, *gathered(k, v, segments), segments, scale, None)[0]


def cudnn(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    rows = (x.unflatten(0, (len(segments.query_counts), -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*rows, is_causal=True, enable_gqa=True)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def measure_training(shape: Model, segments: Segments) -> dict[str, float]:
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    inputs = [random(sum(segments.query_counts), n, shape.head_dim).requires_grad_() for n in heads]
    times = {}
    for name, attend in (("ours", causal.attention), ("FA2", flash2), ("cuDNN", cudnn)):
        if attend is cudnn and len({*segments.query_counts, *segments.key_counts}) > 1:
            times |= {f"{name} forward": torch.nan, f"{name} backward": torch.nan}
            continue
        forward = partial(attend, *inputs, segments, shape.head_dim**-0.5)
        out = forward()
        backward = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), True)
        times[f"{name} forward"] = kernel_microseconds(forward)
        times[f"{name} backward"] = kernel_microseconds(backward)
    if flash3 := vllms_flash3():
        q, k, v = (x.detach() for x in inputs)
        sizes = {"cu_seqlens_q": segments.query_starts, "max_seqlen_q": segments.most_queries}
        sizes |= {"cu_seqlens_k": segments.key_starts, "max_seqlen_k": segments.most_keys}
        forward = partial(flash3, q, *gathered(k, v, segments), **sizes)
        times["FA3 forward"] = kernel_microseconds(forward)
    return times


def in_fp8(keys: Tensor, values: Tensor, step: paged.Step) -> paged.Paged:
    pages, _, heads, dim = keys.shape
    cells = keys.new_empty(pages, heads, PAGE, fp8_cache.cell_bytes(dim), dtype=torch.uint8)
    cache = fp8_cache.of_cells(cells.transpose(1, 2), step)
    fp8_cache.store(keys, values, cache, torch.arange(pages * PAGE, device="cuda"))
    return cache


def measure_decoding(shape: Model, sequences: int, keys: int, shared: int) -> dict[str, float]:
    """Each side plans the step once, as for the layers of a model."""
    table = torch.arange(sequences * -(-keys // PAGE), device="cuda").int().view(sequences, -1)
    table[:, : shared // PAGE] = table[torch.arange(sequences) // 8 * 8, : shared // PAGE]
    starts, counts = (
        torch.arange(sequences + 1, device="cuda").int(),
        table.new_full([sequences], keys),
    )
    page = shape.kv_heads, PAGE, 2 * shape.head_dim
    copies = copies_to_outgrow_l2(len(table.unique()) * 2 * torch.Size(page).numel())
    caches = [random(table.numel(), *page).transpose(1, 2).chunk(2, -1) for _ in range(copies)]
    q, step = random(sequences, shape.heads, shape.head_dim), paged.Step(table, starts, counts, 1)
    rounded = [in_fp8(*cache, step) for cache in caches]
    contenders = {
        "ours": lambda i: paged.attend(q, paged.Paged(*caches[i], step), 0.1),
        "ours, FP8 cache": lambda i: paged.attend(q, rounded[i], 0.1),
    }
    if flash3 := vllms_flash3():
        from vllm.vllm_flash_attn import get_scheduler_metadata

        sizes = sequences, 1, keys, shape.heads, shape.kv_heads, shape.head_dim, counts
        plan = get_scheduler_metadata(*sizes, cu_seqlens_q=starts, page_size=PAGE, causal=True)
        options = {"cu_seqlens_q": starts, "max_seqlen_q": 1, "max_seqlen_k": keys}
        options |= {"seqused_k": counts, "block_table": table, "scheduler_metadata": plan}
        contenders["FA3"] = lambda i: flash3(q, *caches[i], **options)
    return microseconds(contenders, copies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["qwen3-8b", "llama-3.2-1b"])
    models = parser.parse_args().models
    print(torch.cuda.get_device_name())
    for model in models:
        shape = MODELS[model]
        rows = {name: Segments(*row, torch.device("cuda")) for name, row in ROWS.items()}
        print_table(model, {name: measure_training(shape, row) for name, row in rows.items()}, 0)
        steps = {"{} x {}, {} shared".format(*s): measure_decoding(shape, *s) for s in STEPS}
        print_table(f"{model}, decoding", steps)


if __name__ == "__main__":
    main()
