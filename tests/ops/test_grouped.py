"""The grouped GEMMs, the routing around them, and the experts op that joins the two."""

import pytest
import torch
import torch.nn.functional as F

from fp8lora.ops import backend
from fp8lora.ops.elementwise.fused_reference import GELU_TANH, SILU
from fp8lora.ops.experts.layer import Settings
from fp8lora.ops.experts.op import experts
from fp8lora.ops.gemm import grouped, reference
from fp8lora.ops.gemm.tiles import Tile
from fp8lora.ops.projection import Stored, backward_quantization

ops = torch.ops.fp8lora
COUNTS = {
    "ragged": [130, 1, 0, 257, 17],
    "empty at both ends": [0, 0, 128, 64, 0],
    "one takes all": [0, 300, 0, 0, 0],
    "tiles of every width": [530, 64, 65, 160, 161, 192, 193, 224, 225, 700],
    "decode": [1, 0, 2, 0, 1],
    "none": [0] * 5,
}
BLOCKS = ["row", "tensor", (128, 128)]


@pytest.fixture
def stack(weight):
    def make(count, n, k, block):
        qdata, scale, blocks = zip(*(weight(n, k, block) for _ in range(count)), strict=True)
        return Stored(torch.stack(qdata), torch.stack(scale), blocks[0])

    return make


def operands(x, counts, stack, fp8, backward):
    """Each expert's rows, quantized as its dense GEMM wants them."""
    for rows, scale in zip(x.split(counts), stack.scale, strict=True):
        how = (stack.block_size[1],)
        how = backward_quantization(scale, stack.block_size, x.shape[1]) if backward else how
        yield ops.quantize_activations(rows, *how) if fp8 else (rows, None)


def problem(stack, random, counts, block, fp8, backward, n=208, k=400):
    """A grouped GEMM's arguments, and those of each expert's dense one."""
    w = stack(len(counts), n, k, block)
    features, depth = (k, n) if backward else (n, k)
    low, up = random(sum(counts), 12), random(len(counts), features, 12)
    pieces = list(operands(random(sum(counts), depth), counts, w, fp8, backward))
    x, x_scale = (
        None if part[0] is None else torch.cat(part) for part in zip(*pieces, strict=True)
    )
    ends = torch.tensor(counts, device=x.device).cumsum(0).int()
    dense = [
        (*pieces[e], w.qdata[e], w.scale[e], w.block_size, *[None] * (not backward), rows, up[e])
        for e, rows in enumerate(low.split(counts))
    ]
    return (x, x_scale, *w, ends, low, up), dense


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("device", "block", "counts"),
    [
        # A CPU runs the dense GEMM itself, so there only the cutting of the rows can go wrong.
        ("cpu", (128, 128), "ragged"),
        ("cpu", "row", "none"),
        *(pytest.param("cuda", b, c, marks=pytest.mark.gpu) for b in BLOCKS for c in COUNTS),
    ],
    ids=str,
)
def test_each_expert_gets_its_dense_gemms_bits(stack, random, counts, block, fp8, backward):
    arguments, dense = problem(stack, random, COUNTS[counts], block, fp8, backward)
    found = (ops.grouped_gemm_backward if backward else ops.grouped_gemm)(*arguments)
    one = ops.gemm_backward if backward else ops.gemm
    assert torch.equal(found, torch.cat([one(*own) for own in dense]))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_every_tile_gives_those_bits_with_no_fallback(stack, random, block, fp8, backward):
    # More tiles than there are thread blocks.
    counts = (COUNTS["ragged"] + COUNTS["tiles of every width"]) * 10
    (x, x_scale, *w, ends, low, up), _ = problem(stack, random, counts, block, fp8, backward)
    arguments = x, x_scale, Stored(*w), ends, (low, up), backward
    assert grouped.has_kernel(Stored(*w), fp8, backward)
    wanted, built = grouped.by_expert(*arguments, torch.bfloat16), backend.extension()
    for size in built.wide_tiles + (() if backward else built.narrow_tiles):
        for multicast in (1, 2):
            assert torch.equal(grouped.launch(*arguments, Tile(size, multicast)), wanted)


def test_a_nan_stays_in_its_row(stack, random, device):
    x, ends = random(40, 256), torch.tensor([17, 40], dtype=torch.int32, device=device)
    x[17] = torch.nan  # The first expert's tile reads it too.
    y = ops.grouped_gemm(x, None, *stack(2, 128, 256, "row"), ends)
    assert y.isnan().any(1).nonzero().flatten().tolist() == [17]


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ends": torch.tensor([2, 4])}, "ends must have dtype torch.int32"),
        ({"ends": torch.tensor([4]).int()}, r"ends must have shape \[2\]"),
        ({"ends": torch.tensor([5, 4]).int()}, "ends must rise from 0 to the 4 rows"),
        ({"ends": torch.tensor([1, 3]).int()}, "ends must rise from 0 to the 4 rows"),
        ({"scale": torch.ones(3, 16, 1)}, r"scale must have shape \[2, "),
        ({"scale": torch.ones(2, 8, 1)}, r"scale must have shape \[16, 1\]"),
        ({"x": torch.ones(4, 31)}, r"x must have shape \[\*, 32\]"),
        ({"low": torch.ones(4, 8)}, "low and up must be given together"),
        ({"low": torch.ones(4, 8), "up": torch.ones(16, 8)}, r"up must have shape \[2, "),
    ],
)
def test_bad_arguments_are_named(stack, change, message):
    arguments = {"x": torch.ones(4, 32), "x_scale": None, **stack(2, 16, 32, "row")._asdict()}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.grouped_gemm(**(arguments | {"ends": torch.tensor([2, 4]).int()} | change))


class Layer:
    """Five experts, of which the last gets no token."""

    def __init__(self, stack, random, block, ranks=(8, 16), sizes=(256, 128), dtype=torch.bfloat16):
        hidden, width = sizes
        self.stacks = stack(5, 2 * width, hidden, block), stack(5, hidden, width, block)
        self.x, self.d_out = random(2, 70, hidden, dtype=dtype)
        self.weights, self.chosen = random(70, 4, dtype=dtype).softmax(1).topk(3)
        self.adapters = [
            0.05 * random(*shape, dtype=dtype)
            for (_, n, k), r in zip((s.qdata.shape for s in self.stacks), ranks, strict=True)
            for shape in ((5, r, k), (5, n, r))
        ]

    def ours(self, x, weights, *adapters, activation=SILU, modes=("bf16", "exact")):
        options = Settings(*(s.block_size for s in self.stacks), list(activation), *modes, None)
        stored = [tensor for stack in self.stacks for tensor in stack[:2]]
        return experts(x, self.chosen[: len(x)], weights, stored, list(adapters), options)

    def plain(self, x, weights, *adapters, activation=SILU):
        gate_up, down = (
            torch.stack(
                [reference.dequantize(q, s, block, x.dtype) for q, s in zip(*w, strict=True)]
            )
            + b @ a
            for (*w, block), a, b in zip(self.stacks, adapters[::2], adapters[1::2], strict=True)
        )
        gate, up = torch.einsum("th,enh->ten", x, gate_up).chunk(2, -1)
        gate = F.silu(gate) if activation == SILU else F.gelu(gate, approximate="tanh")
        every = torch.einsum("tew,ehw->teh", gate * up, down)
        return (every.take_along_dim(self.chosen[..., None], 1) * weights[..., None]).sum(1)

    def step(self, run, dtype=None, **options):
        """The output, and the gradients of the input, the router's weights and the adapters."""
        leaves = [t.to(dtype or t.dtype).detach() for t in (self.x, self.weights, *self.adapters)]
        out = run(*(t.requires_grad_() for t in leaves), **options)
        return out.detach(), *torch.autograd.grad(out, leaves, self.d_out.to(out.dtype))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    ("activation", "ranks"), [(SILU, (8, 16)), (GELU_TANH, (0, 8)), (SILU, (0, 0))]
)
def test_weight_only_experts_are_as_accurate_as_bf16(
    stack, random, assert_accurate, block, activation, ranks
):
    layer = Layer(stack, random, block, ranks)
    runs = (layer.ours, None), (layer.plain, torch.float32), (layer.plain, None)
    results = [layer.step(*run, activation=activation) for run in runs]
    for found, exact, pytorch in zip(*results, strict=True):
        assert_accurate(found, exact, pytorch)
    assert not any(gradient[4].any() for gradient in results[0][3:])


@pytest.mark.parametrize("device", ["cpu"])
def test_sizes_that_no_kernel_takes(stack, random):
    layer = Layer(stack, random, (32, 32), sizes=(100, 50), dtype=torch.float32)
    torch.testing.assert_close(
        layer.step(layer.ours), layer.step(layer.plain), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(("modes", "roundings"), [(("fp8", "exact"), 3), (("fp8", "fp8"), 5)])
def test_fp8_experts_are_within_their_roundings(stack, random, block, modes, roundings):
    """An e4m3 rounding has a relative error of about 2^-5, and the gates count twice."""
    layer = Layer(stack, random, block)
    results = layer.step(layer.ours, modes=modes), layer.step(layer.plain, torch.float32)
    for found, exact in zip(*results, strict=True):
        assert 2**-8 < (found - exact).norm() / exact.norm() < 2**-5 * roundings**0.5


def test_experts_repeat_bit_for_bit(stack, random):
    layer = Layer(stack, random, "row")
    first, second = (layer.step(layer.ours, modes=("fp8", "fp8")) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_no_tokens(stack, random):
    layer = Layer(stack, random, "row")
    assert layer.ours(layer.x[:0], layer.weights[:0], *layer.adapters).shape == (0, 256)


def test_experts_compile_into_one_graph(stack, random):
    layer = Layer(stack, random, "row")
    compiled = torch.compile(layer.ours, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, layer.step(compiled), layer.step(layer.ours)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_follows_new_routing(stack, random):
    layer, graph = Layer(stack, random, "row"), torch.cuda.CUDAGraph()
    inputs = layer.x, layer.weights, *layer.adapters
    layer.ours(*inputs)
    with torch.cuda.graph(graph):
        out = layer.ours(*inputs)
    layer.chosen.copy_(4 - layer.chosen)
    graph.replay()
    assert torch.equal(out, layer.ours(*inputs))
