"""Launches every kernel on ragged shapes, for a sanitizer to watch.

It computes no reference: racecheck crashes on some of cuBLAS's kernels.
"""

import itertools

import torch

from fp8lora.ops import backend, gemm, paged, stages
from fp8lora.ops.attention import Attention
from fp8lora.ops.draw import draw
from fp8lora.ops.dropout import Dropout
from fp8lora.ops.low_rank import over_tokens, to_ranks
from fp8lora.ops.packing import Factors, Group, Packing
from fp8lora.ops.projection import backward_quantization
from fp8lora.ops.quantize import Quantization
from fp8lora.ops.segments import Segments
from fp8lora.ops.tiles import Tile

ops = torch.ops.fp8lora
TOKENS = 141


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def gemms():
    n, k = 1168, 2192  # more stages than any ring has
    built, signal = backend.extension(), torch.zeros((), dtype=torch.int32)
    for block, fp8, backward in itertools.product([(1, k), (128, 128)], *[(False, True)] * 2):
        rows = n if backward else 208
        w = *ops.quantize(random(rows, k), block), block
        features, depth = (k, rows) if backward else (rows, k)
        x = random(TOKENS, depth)
        how = backward_quantization(w[1], block, depth) if backward else (block[1],)
        operand = ops.quantize_activations(x, *how) if fp8 else (x, None)
        bias, up = None if backward else random(features), random(features, 72)
        sizes = built.wide_tiles + (() if backward else built.narrow_tiles)
        for size, multicast in itertools.product(sizes, (1, 2)):
            low = to_ranks(x, random(depth, 72), signal.zero_())
            options = {"backward": backward, "tile": Tile(size, multicast, 4)}
            gemm.launch(
                *operand, *w, bias, low, up, signal=signal if multicast == 1 else None, **options
            )


def adapters():
    for rank in (24, 56, 104):
        x, low = random(333, 1136), random(333, rank)
        to_ranks(x, random(1136, rank))
        for is_gated in (False, True):
            over_tokens(x, low, is_gated)
    dropout, a = Dropout([40, rank], [9000, 3000], torch.arange(2)), random(rank, 1136)
    dropout.down(x, a)
    dropout.a_gradient(x, low)
    dropout.add_x_gradient(x, low, a.t().contiguous())
    packing = Packing([Group([Factors(random(5, 72), random(40, 5).float(), 2.0, 8)], 56)])
    packing.unpack(packing.pack(torch.bfloat16))


def attention():
    for dim, window in itertools.product((64, 128), (None, 70)):
        attention = Attention(
            Segments([350, 1, 77], [None, 0, 0], torch.device("cuda")), 0.1, window
        )
        saved = attention.forward(*(random(428, heads, dim) for heads in (4, 2, 2)))
        attention.backward(random(428, 4, dim), saved)
        table, counts = torch.arange(66).int().view(3, 22), torch.tensor([350, 0, 17]).int()
        cache = paged.Paged(*random(2, 66, 16, 2, dim), table, None, counts, 1, 350)
        paged.decode(random(3, 18, dim), cache, 0.1)


def rows():
    width, heads = 576, 9
    x, weight = random(TOKENS, width), random(width)
    rotary = stages.Rotary(random(64), random(64), *random(2, 1, TOKENS, 64), 1e-6)
    qkv, query, key = (random(1, TOKENS, count, 64) for count in (heads, 5, 2))
    folded = Quantization(width, torch.rand(width))
    for how in (Quantization(), Quantization(128), folded):
        stages.rms_norm(x, x, weight, 1e-6, how)
        stages.rms_norm_backward(x, x, x, weight, 1e-6, how)
        stages.swiglu(random(TOKENS, 2 * width), how)
        stages.swiglu_backward(random(TOKENS, width // 2), x, how)
        stages.norm_rotary_backward(query, key, key, qkv, rotary, how)
    stages.norm_rotary(qkv, rotary, 5)
    stages.norm_rotary_to_cache(qkv, rotary, 5, *random(2, 9, 16, 2, 64), torch.arange(TOKENS) - 1)
    for dtype, block in itertools.product(
        (torch.float16, torch.float32), (x.shape, (1, width), (64, 64))
    ):
        ops.quantize(x.to(dtype), block)
    logits, numbers = random(3, 8200), torch.arange(3)
    ops.logprobs(logits, draw(logits, numbers, numbers, 0.7)[0], 0.7, True)


if __name__ == "__main__":
    with torch.device("cuda"):
        for launch in (gemms, adapters, attention, rows):
            launch()
    torch.cuda.synchronize()
