"""Attention over a sampler's paged cache, with the bits of the trainer's forward."""

import functools
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.attention import flash
from fp8lora.ops.attention.causal import KERNEL_HEAD_DIMS, padded, sequence_reference, unpadded
from fp8lora.ops.backend import has_kernels, packed, say_once


class Paged(NamedTuple):
    """The cache, and the sequences of one step in it.

    The table and the counts must be older than `q`'s own inputs: the kernel reads them early.
    """

    keys: Tensor  # [pages, page_size, heads, padded dim]
    values: Tensor
    page_table: Tensor  # [sequences, pages]
    query_starts: Tensor  # [sequences + 1]
    key_counts: Tensor  # [sequences]
    most_queries: int
    most_keys: int


def attend(q: Tensor, cache: Paged, scale: float, window: int | None = None) -> Tensor:
    """For `q [tokens, heads, dim]`, however sequences are batched and cut into steps.

    A query sees its last `window` keys, itself included.
    """
    if not has_kernels(q.device):
        return reference(q, cache, scale, window)
    if window is not None:
        return unpadded(by_flash(padded(q), cache, scale, window), q.shape[2])
    is_decoding = cache.most_queries == 1 and len(q) == len(cache.key_counts)
    run = decode if is_decoding and has_decode_kernel(q.device, cache.keys.shape[3]) else by_flash
    return unpadded(run(padded(q), cache, scale), q.shape[2])


def by_flash(q: Tensor, cache: Paged, scale: float, window: int | None = None) -> Tensor:
    keys: dict[str, object] = {"k": cache.keys, "v": cache.values, "page_table": cache.page_table}
    if window is not None:
        keys |= {"window_size_left": window - 1, "window_size_right": 0}
    lengths = {"seqused_k": cache.key_counts, "max_seqlen_k": cache.most_keys}
    return flash.flash3_forward(q, cache.query_starts, cache.most_queries, scale, keys | lengths)[0]


def decode(q: Tensor, cache: Paged, scale: float) -> Tensor:
    """One query for each sequence. One with no keys, which is padding, gets zeros."""
    if not has_kernels(q.device):
        return reference(q, cache, scale)
    out, tables = q.new_empty(q.shape), (cache.page_table, cache.key_counts)
    torch.ops._fp8lora.decode_attention.default(
        packed(q), cache.keys, cache.values, *tables, scale, out
    )
    return out


def reference(q: Tensor, cache: Paged, scale: float, window: int | None = None) -> Tensor:
    """Rows of padding get zeros. No key before a window is read: its page may have been freed."""
    outputs, page_size = torch.zeros_like(q), cache.keys.shape[1]
    spans = pairwise(cache.query_starts.tolist())
    for pages, count, (start, end) in zip(cache.page_table, cache.key_counts, spans, strict=False):
        if count and end > start:
            first = max(0, count - (end - start) - window + 1) if window else 0
            places = torch.arange(first, count, device=q.device)
            k, v = (x[pages[places // page_size], places % page_size] for x in cache[:2])
            k, v = (x[..., : q.shape[2]].to(q.dtype) for x in (k, v))
            outputs[start:end] = sequence_reference(q[start:end], k, v, scale, window)
    return outputs


@functools.cache
def has_decode_kernel(device: torch.device, head_dim: int) -> bool:
    """Ours rounds as today's FlashAttention 3 does, so it is tried against the installed one.

    That waits for the device: call it once before a CUDA graph is captured.
    """
    if head_dim not in KERNEL_HEAD_DIMS:
        return False
    generator, sequences = torch.Generator(device).manual_seed(0), 512

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, head_dim, generator=generator, device=device).bfloat16()

    # A last bit of fp32 shows in one result of 65,536, so this takes millions.
    steps = torch.arange(sequences + 1, device=device, dtype=torch.int32)
    tables = steps[:32].repeat(sequences, 1), steps, steps[1:].clone()
    keys, values = random(2, 32, 16, 8)
    q, cache = random(sequences, 64), Paged(keys, values, *tables, 1, sequences)
    if torch.equal(decode(q, cache, 0.1), by_flash(q, cache, 0.1)):
        return True
    say_once("this FlashAttention 3 rounds unlike our faster decode attention, so it decodes too.")
    return False
