"""Launches every kernel on ragged shapes, for a sanitizer to watch.

It computes no reference: racecheck crashes on some of cuBLAS's kernels.
"""

import itertools

import torch

from fp8lora.ops import backend
from fp8lora.ops.adapter import grouped_low_rank
from fp8lora.ops.adapter.dropout import Dropout
from fp8lora.ops.adapter.low_rank import narrow_linear, over_tokens, to_ranks
from fp8lora.ops.adapter.packing import Factors, Group, Packing
from fp8lora.ops.adapter.stack_packing import StackPacking
from fp8lora.ops.attention import fp8_cache, indexed, paged
from fp8lora.ops.attention.causal import Attention, padded_dim
from fp8lora.ops.attention.choose_blocks import Blocks, choose_blocks
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta import paged as delta_paged
from fp8lora.ops.delta import rule
from fp8lora.ops.delta.convolution import convolve, convolve_backward
from fp8lora.ops.delta.reference import Inputs
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.draw import draw
from fp8lora.ops.elementwise.fused_reference import GELU_TANH
from fp8lora.ops.elementwise.output_gate import OutputGate
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.elementwise.streams import Streams
from fp8lora.ops.experts.choose import choose, choose_backward
from fp8lora.ops.experts.routing import Routing
from fp8lora.ops.gemm import dense, grouped
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.ops.gemm.tiles import Tile
from fp8lora.ops.projection import Stored, backward_quantization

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
        tiles = [Tile(size, multicast, 4) for size in sizes for multicast in (1, 2)]
        if fp8 and not backward and block[0] == 1:
            tiles += [Tile(size, 1, 4, is_long=True) for size in built.long_tiles]
        for tile in tiles:
            multicast = tile.multicast
            low = to_ranks(x, random(depth, 72), signal.zero_())
            options = {"backward": backward, "tile": tile}
            options["onto"] = random(TOKENS, features) if multicast == 2 else None
            dense.launch(
                *operand, *w, bias, low, up, signal=signal if multicast == 1 else None, **options
            )


def experts():
    n, k, built = 208, 400, backend.extension()
    routing = Routing.of(torch.tensor([0, 2, 2, 2, 3])[torch.randint(5, (TOKENS, 2))], 5)
    for block, fp8, backward in itertools.product([(1, k), (128, 128)], *[(False, True)] * 2):
        qdata, scale = (part.repeat(5, 1, 1) for part in ops.quantize(random(n, k), block))
        features, depth = (k, n) if backward else (n, k)
        how = Quantization(n, torch.rand(5, n)) if backward else Quantization(block[1])
        x = routing.gather(random(TOKENS, depth), how if fp8 else Quantization())
        if backward:
            dy, weights = random(2 * TOKENS, n // 2), random(TOKENS, 2)
            low = random(2 * TOKENS, 24) if fp8 else None
            routing.swiglu_backward(dy, random(2 * TOKENS, n), weights, low, how, GELU_TANH)
        arguments = Stored(qdata, scale, block), routing.ends
        adapter = random(2 * TOKENS, 8), random(5, features, 8)
        sizes = built.wide_tiles + (() if backward else built.narrow_tiles)
        for tile in itertools.starmap(Tile, itertools.product(sizes, (1, 2))):
            y = grouped.launch(x.values, x.scale, *arguments, adapter, backward, tile)
        routing.combine(y, *((random(TOKENS, 2), random(TOKENS, features)) if fp8 else ()))
    for tokens, rank in ((routing.tokens, 24), (None, 72)):
        x = random(2 * TOKENS, k)
        low = grouped_low_rank.to_ranks(x, tokens, random(5, k, rank), routing.ends)
        terms = (x, tokens, low), (random(2 * TOKENS, n), None, low)
        grouped_low_rank.over_tokens(*map(grouped_low_rank.Term._make, terms), routing.ends)
    ends = torch.tensor([100, 2 * TOKENS], dtype=torch.int32)  # over a tile of rows for each
    for rank in (24, 72):
        grouped_low_rank.to_ranks(x, routing.tokens, random(2, k, rank), ends)
    for logits, is_normalized in ((random(TOKENS, 50), True), (random(TOKENS, 50).float(), False)):
        chosen, weights = choose(logits, 3, is_normalized)
        choose_backward(weights, logits, chosen, weights, is_normalized)
    packing = StackPacking([Factors(random(15, 72), random(40, 15).float(), 2.0, 0)], 3)
    packing.unpack(packing.pack(torch.bfloat16))


def adapters():
    for rank in (24, 56, 104):
        x, low = random(333, 1136), random(333, rank)
        to_ranks(x, random(1136, rank))
        narrow_linear(x[:77], random(rank, 1136), random(3, 1136), addend=random(77, rank + 3))
        for activation in (None, GELU_TANH):
            over_tokens(x, low, activation)
    dropout, a = Dropout([40, rank], [9000, 3000], torch.arange(2)), random(rank, 1136)
    dropout.down(x, a)
    dropout.a_gradient(x, low)
    dropout.add_x_gradient(x, low, a.t().contiguous())
    packing = Packing([Group([Factors(random(5, 72), random(40, 5).float(), 2.0, 8)], 56)])
    packing.unpack(packing.pack(torch.bfloat16))


def attention():
    segments = Segments([650, 1, 77], [None, 0, 0], torch.device("cuda"))
    table = torch.arange(4 * 42).int().view(4, 42)
    table[3, :32] = table[0, :32]
    counts = torch.tensor([650, 0, 170, 600]).int()
    for dim, window in itertools.product((64, 128, 256, 512), (None, 70)):
        attention = Attention(segments, 0.1, window)
        saved = attention.forward(*(random(728, heads, dim) for heads in (2, 1, 1)))
        attention.backward(random(728, 2, dim), saved)
        for starts, most_queries in (([0, 2, 2, 3, 5], 2), ([0, 1, 2, 142, 143], 140)):
            step = paged.Step(table, torch.tensor(starts).int(), counts, most_queries)
            cache = paged.Paged(*random(2, table.numel(), 16, 2, dim), step)
            paged.attend(q := random(starts[-1] + 2, 6, dim), cache, 0.1, window)
            cells = torch.zeros(table.numel(), 2, 16, fp8_cache.cell_bytes(dim), dtype=torch.uint8)
            cells = cells.transpose(1, 2)
            cache, (k, v) = fp8_cache.of_cells(cells, step), random(2, 1, 5, 2, dim - 8)
            fp8_cache.store(*fp8_cache.rounded(k, v), cache, torch.tensor([7, -1, 16, 0, 2687]))
            paged.attend(q, cache, 0.1, window)
    for dim in (64, 128, 256, 512):
        qkv = [random(n, heads, dim).requires_grad_() for n, heads in ((70, 2), (601, 1), (601, 1))]
        index, indexer = (
            (random(70, 2, 16), random(150, 16)),
            indexed.Indexer(None, None, 0, 4, 130),
        )
        indexed.sequence_attention(*qkv, indexer, index, 0.1).sum().backward()
    blocks = Blocks(random(table.numel(), 16, 2, 40)[:, :, 1], table, 4, 168)
    choose_blocks(random(4, 9, 40), torch.arange(4), counts, blocks, 4, 50)


def rows():
    width = 576
    x, weight = random(TOKENS, width), random(width)
    folded = Quantization(width, torch.rand(width))
    streams, update, shares = Streams(3, weight, 1e-6, 1.0), random(TOKENS, 192), random(TOKENS, 3)
    streams.norm_backward(x, streams.mix(x, x), x, x, x)
    streams.inject_backward(streams.inject(x, update, shares), update, shares)
    for how in (Quantization(), Quantization(128), folded):
        stages.rms_norm(x, x, weight, 1e-6, how)
        stages.rms_norm_backward(x, x, x, weight, 1e-6, how)
        streams.mix_backward(update, x, streams.norm(x, how).value, how)
        stages.swiglu(random(TOKENS, 2 * width), how)
        stages.swiglu_backward(random(TOKENS, width // 2), x, how)
    for dtype, block in itertools.product(
        (torch.float16, torch.float32), (x.shape, (1, width), (64, 64))
    ):
        ops.quantize(x.to(dtype), block)
    logits, numbers = random(3, 8195), torch.arange(3)
    ops.logprobs(logits, draw(logits, numbers, numbers, 0.7, 30.0)[0], 0.7, True)
    ops.logprobs_and_entropy(logits, draw(logits, numbers, numbers, 0.7)[0], 0.7, True, 30.0)


def heads():
    for dim, is_fancy in ((64, False), (88, True), (328, False)):
        weights = (random(count * dim if is_fancy else dim) for count in (5, 2))
        extras = (1.0, random(1, TOKENS), True) if is_fancy else ()
        rotary = Rotary(5, *random(2, 1, TOKENS, 64), *weights, 1e-6, *extras)
        qkv, query, key = (random(1, TOKENS, count, dim) for count in (9 + 5 * is_fancy, 5, 2))
        rotary.forward(qkv)
        rotary.to_cache(qkv, *random(2, 9, 16, 2, padded_dim(dim)), torch.arange(TOKENS) - 1)
        gate = OutputGate(random(dim) if is_fancy else None, 1e-6, is_fancy)
        gate.backward(*random(2, TOKENS, 5 * dim), query[0])
        for how in (Quantization(), Quantization(128), Quantization(2**12)):
            rotary.backward([query, key, key, query][: 3 + is_fancy], qkv, how)
            gate.forward(random(TOKENS, 5 * dim), query[0], how)


def convolutions():
    segments = Segments([100, 1, 40], [None, 0, 0], torch.device("cuda"))
    inputs = random(TOKENS, 576), random(408, 4), segments
    dys = random(TOKENS, 3, 72), *convolve(*inputs, [72, 72, 264])[1:]
    convolve_backward(dys, random(TOKENS, 168), *inputs, Quantization(576))


def delta_rules():
    segments, dim = Segments([100, 1, 40], [None, 0, 0], torch.device("cuda")), rule.KERNEL_DIM
    shapes = [(TOKENS, 1, dim)] * 2 + [(TOKENS, 2, dim), (TOKENS, 2), (TOKENS, 2), (2,), (2,)]
    x = Inputs._make(random(*shape).requires_grad_() for shape in shapes)
    rule.mix(x, segments).sum().backward()
    rule.forward(x, segments, keeps_states=True)

    taps = random(4 * dim, 4)
    empty = delta_paged.PageLayout.of(2, dim, dim, taps, drafts=4).unused(taps.device)[:3]
    for length, rows in ((110, 110), (115, 5), (113, 1)):
        tables = (torch.tensor(table, dtype=torch.int32) for table in ([0], [0, rows], [length]))
        pages = delta_paged.Pages(*empty, rule.Step.of(*tables, rows))
        delta_paged.convolve(random(rows, 6 * dim), taps, pages, [dim, dim, 2 * dim])
        delta_paged.mix(x.of_tokens(slice(rows)), pages)

    heads = 1024  # so many that a thread block takes several
    shapes = [(7, 1, dim)] * 2 + [(7, heads, dim), (7, heads), (7, heads), (heads,), (heads,)]
    empty = delta_paged.PageLayout.of(heads, dim, dim, taps, drafts=4).unused(taps.device)[:3]
    for length in (5, 18):
        tables = (torch.tensor(table, dtype=torch.int32) for table in ([0], [0, 5], [length]))
        pages = delta_paged.Pages(*empty, rule.Step.of(*tables, 5))
        delta_paged.mix(Inputs._make(random(*shape) for shape in shapes), pages)


if __name__ == "__main__":
    with torch.device("cuda"):
        for launch in (gemms, experts, adapters, attention, rows, heads, convolutions, delta_rules):
            launch()
    torch.cuda.synchronize()
