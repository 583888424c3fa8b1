import pytest
import torch
from shapes import MODELS

from fp8lora.ops import backend
from fp8lora.ops.elementwise import stages
from fp8lora.ops.gemm import dense, reference
from fp8lora.ops.gemm.tiles import NARROW_TOKENS, Tile, choose_tile
from fp8lora.ops.projection import Adapter, Projection, Stored, backward_quantization

ops = torch.ops.fp8lora
gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
every_mode = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
both_ways = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
row_and_block = pytest.mark.parametrize("block_size", ["row", (128, 128)], ids=["row", "block"])


class Case:
    """One product, with its fp32 result and PyTorch's own at the same precision."""

    def __init__(self, random, w, tokens, fp8, backward, rank=0):
        self.w, self.backward = w, backward
        features, depth = w[0].t().shape if backward else w[0].shape
        self.x = random(tokens, depth) * random(tokens, 1).exp()
        self.operand = (self.x, None)
        if fp8:
            how = backward_quantization(w[1], w[2], depth) if backward else (w[2][1],)
            self.operand = ops.quantize_activations(self.x, *how)
        self.adapter = (random(tokens, rank), random(features, rank) / 8) if rank else (None, None)
        self.bias = None if backward or not rank else random(features)

    def run(self, source=ops):
        if self.backward:
            return source.gemm_backward(*self.operand, *self.w, *self.adapter)
        return source.gemm(*self.operand, *self.w, self.bias, *self.adapter)

    def launch(self, tile, onto=None):
        operands = (*self.operand, *self.w, self.bias, *self.adapter)
        return dense.launch(*operands, backward=self.backward, tile=tile, onto=onto)

    def expected(self):
        exact = self.run(reference)
        if self.operand[1] is not None:
            return exact, exact.bfloat16()
        w = reference.dequantize(*self.w)
        rounding = w.bfloat16().float() - w
        return exact, (
            exact + self.x.float() @ (rounding if self.backward else rounding.t())
        ).bfloat16()


@gpu
@every_mode
@both_ways
@pytest.mark.parametrize(
    "block_size", ["row", "tensor", (128, 128), (64, 128), (128, 64), (32, 32), (256, 256)], ids=str
)
@pytest.mark.parametrize(("n", "k"), [(576, 1536), (192, 576), (200, 328), (384, 384), (16, 48)])
def test_matches_fp32(random, weight, assert_accurate, n, k, block_size, fp8, backward):
    w = weight(n, k, block_size)
    for tokens, rank in [(0, 8), (1, 0), (17, 5), (100, 0), (300, 24)]:
        case = Case(random, w, tokens, fp8, backward, rank)
        if tokens * min(n, k) == 16:
            continue  # too few values for their errors to be compared
        assert_accurate(case.run(), *case.expected())


@pytest.mark.parametrize("device", ["cpu"])
@every_mode
@both_ways
@pytest.mark.parametrize("block_size", ["row", "tensor", (32, 64), (128, 128)], ids=str)
def test_the_reference_is_the_plain_product(random, weight, block_size, fp8, backward):
    def spread(values, scale, block):
        rows, columns = map(torch.arange, values.shape)
        return values.double() * scale[rows // block[0]][:, columns // block[1]]

    case = Case(random, weight(72, 200, block_size), 5, fp8, backward, rank=3)
    (x, x_scale), w, (low, up) = case.operand, spread(*case.w), case.adapter
    x = spread(x, x_scale, (1, 72 if backward else case.w[2][1])) if fp8 else x.double()
    if fp8 and backward and block_size in ("row", "tensor"):  # The row scales are in `x`.
        w = case.w[0].double()
    product = x @ w if backward else x @ w.t() + case.bias
    torch.testing.assert_close(
        case.run(reference), (product + low.double() @ up.double().t()).float()
    )
    assert torch.equal(case.run(), case.run(reference).bfloat16())


@gpu
@every_mode
@both_ways
@row_and_block
def test_every_tile_gives_the_same_bits(random, weight, assert_accurate, block_size, fp8, backward):
    built = backend.extension()
    sizes = built.wide_tiles + (() if backward else built.narrow_tiles)
    case = Case(random, weight(1104, 1136, block_size), 333, fp8, backward, rank=104)
    first = case.launch(Tile(128, 1))
    assert_accurate(first, *case.expected())
    tiles = [Tile(size, multicast, 4) for size in sizes for multicast in (1, 2)]
    if fp8 and not backward and block_size == "row":
        tiles += [Tile(size, 1, 4, is_long=True) for size in built.long_tiles]
    for tile in tiles:
        assert torch.equal(case.launch(tile), first), tile
        stream = random(*first.shape)
        assert torch.equal(stream + first, case.launch(tile, onto=stream)), tile


@gpu
@every_mode
@both_ways
@row_and_block
@pytest.mark.parametrize("layer", MODELS["qwen3-8b"].gemms)
def test_model_shapes(random, weight, assert_accurate, layer, block_size, fp8, backward):
    n, k, adapters = MODELS["qwen3-8b"].gemms[layer]
    w = weight(n, k, block_size)
    for tokens in (48, 200, 4112):
        case = Case(random, w, tokens, fp8, backward, 32 * adapters)
        exact, pytorch = case.expected()
        if fp8 and block_size == "row":  # at this depth, FP8 tensor cores' own rounding shows
            (q, scale), qdata = case.operand, w[0].t().contiguous() if backward else w[0]
            w_scale = scale.new_ones(1, k) if backward else w[1].t()
            product = torch._scaled_mm(
                q, qdata.t(), scale, w_scale, out_dtype=torch.bfloat16, use_fast_accum=True
            )
            pytorch = exact + product - (q.float() * scale) @ (qdata.float().t() * w_scale)
        assert_accurate(case.run(), exact, pytorch)


@gpu
@pytest.mark.parametrize("activations", ["fp8", "bf16"])
@row_and_block
def test_a_token_does_not_depend_on_its_batch(random, weight, block_size, activations):
    w, x = weight(4096, 4096, block_size), random(2100, 4096)
    rest = (None, random(32, 4096) / 64, random(4096, 32), activations)
    whole = ops.linear(x, *w, *rest)
    for tokens in (1, 16, 17, 50, 65, 200, 257, 700):
        assert torch.equal(ops.linear(x[:tokens], *w, *rest), whole[:tokens])


@gpu
@pytest.mark.parametrize("activations", ["fp8", "bf16"])
@row_and_block
@pytest.mark.parametrize("tokens", [1, 40, 200, 300])
def test_overtaking_the_adapter_changes_no_bit(random, weight, tokens, block_size, activations):
    """In a graph, as a sampler runs it, so that the kernels really overlap."""
    projection = Projection([Stored(*weight(2304, 2304, block_size))], random(2304), activations)
    adapter, norm = Adapter(random(2304, 32).t() / 64, random(2304, 32)), random(2304)
    x, signals = random(tokens, 2304), torch.zeros(6, dtype=torch.int32, device="cuda")

    def layers(signals, y=x):
        for signal in signals:
            normed = stages.rms_norm(y, None, norm, 1e-6, projection.input_quantization)[1]
            y = projection.forward(normed, adapter._replace(signal=signal))[0]
        return y

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = layers(signals.zero_())
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(found, layers([None] * len(signals)))


@gpu
def test_more_than_2_to_the_31_outputs(random, weight, assert_accurate):
    w, tokens = weight(16384, 64, "row"), 2**17 + 8
    x = random(tokens, 64)
    y = ops.gemm(x, None, *w)
    assert torch.equal(y[-300:], ops.gemm(x[-300:], None, *w))
    q, scale = ops.quantize_activations(y, 16384)
    tail = ops.quantize_activations(y[-300:], 16384)
    assert torch.equal(q[-300:].float(), tail[0].float())
    assert torch.equal(ops.gemm_backward(q, scale, *w)[-300:], ops.gemm_backward(*tail, *w))


@pytest.mark.parametrize(("fp8", "row_scaled"), [(True, True), (True, False), (False, True)])
def test_steps_with_drafts_take_long_tiles_where_there_are_any(fp8, row_scaled):
    for n, _, _ in MODELS["qwen3-8b"].gemms.values():
        for tokens in (80, 128, 160, 192, 384):
            assert choose_tile(tokens, n, fp8, row_scaled, False, 132).is_long == (
                fp8 and row_scaled
            )
            assert not choose_tile(tokens, n, fp8, row_scaled, True, 132).is_long


def test_decoding_spreads_the_weight_over_the_multiprocessors():
    for n, _, _ in MODELS["qwen3-8b"].gemms.values():
        for tokens in (1, 8, 64):
            tile = choose_tile(tokens, n, True, True, False, 132)
            assert tile.tokens in NARROW_TOKENS
            assert n // 64 * -(-tokens // tile.tokens) >= 64
        assert choose_tile(8192, n, True, True, False, 132).tokens == 256
        assert choose_tile(8, n, True, True, True, 132).tokens not in NARROW_TOKENS


@pytest.mark.parametrize(
    ("argument", "spoil"),
    [
        ("x", lambda x: x.double()),
        ("x", lambda x: x[:, :-1]),
        ("x", lambda x: x.t().contiguous().t()),
        ("x", lambda x: x.to("meta")),
        ("qdata", lambda qdata: qdata.bfloat16()),
        ("qdata", lambda qdata: qdata.t().contiguous().t()),
        ("scale", lambda scale: scale.t()),
        ("scale", lambda scale: scale.bfloat16()),
        ("scale", lambda scale: scale.to("meta")),
        ("block_size", lambda _: (0, 128)),
        ("bias", lambda bias: bias[1:]),
        ("low", lambda _: None),
        ("up", lambda up: up[:, 1:]),
    ],
)
def test_errors_name_the_argument(random, weight, argument, spoil):
    arguments = dict(
        zip(("qdata", "scale", "block_size"), weight(128, 256, (128, 128)), strict=True)
    )
    arguments |= {"x": random(4, 256), "x_scale": None, "bias": random(128)}
    arguments |= {"low": random(4, 8), "up": random(128, 8)}
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises((TypeError, ValueError), match=f"^{argument} "):
        ops.gemm(**arguments)
