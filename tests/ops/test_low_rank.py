import pytest
import torch

from fp8lora.ops.adapter.low_rank import narrow_linear, over_tokens, to_ranks
from fp8lora.ops.elementwise import fused_reference

SHAPES = {
    "ragged-one": (1, 48, 8),
    "ragged-few": (77, 1136, 24),
    "ragged": (1333, 1136, 104),
    "ragged-deep": (300, 9296, 72),
    "three-adapters": (2100, 576, 96),
    "a router's adapter": (600, 8, 128),
    "high-rank": (600, 256, 520),
}
gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
shapes = pytest.mark.parametrize(("tokens", "width", "rank"), SHAPES.values(), ids=SHAPES)


@pytest.mark.parametrize("device", ["cpu"])
def test_the_products_without_a_kernel(random):
    x, low, weight = (random(*s, dtype=torch.float32) for s in ((9, 48), (9, 5), (3, 48)))
    gated = torch.nn.functional.silu(x[:, :24]) * x[:, 24:]
    found = over_tokens(x, low, fused_reference.SILU)
    torch.testing.assert_close(found, torch.einsum("tw,tr->wr", gated, low))
    torch.testing.assert_close(narrow_linear(x, weight), torch.einsum("tw,ow->to", x, weight))


@gpu
@shapes
def test_to_ranks(random, assert_accurate, tokens, width, rank):
    x, factor = random(tokens, width + 8)[:, 8:], random(width, rank)
    assert_accurate(to_ranks(x, factor), x.float() @ factor.float())


@gpu
@shapes
@pytest.mark.parametrize("gated_by", [None, fused_reference.SILU, fused_reference.GELU_TANH])
def test_over_tokens(random, assert_accurate, tokens, width, rank, gated_by):
    x, low = random(tokens, width), random(tokens, rank)
    used = fused_reference.swiglu(x, gated_by).bfloat16() if gated_by else x
    found = over_tokens(x, low, gated_by)
    assert_accurate(found, used.float().t() @ low.float())
    assert torch.equal(over_tokens(x, low, gated_by), found)


@gpu
@pytest.mark.parametrize(
    ("width", "rank"), [(8, 128), (576, 8), (4096, 96), (12288, 32), (25600, 200)]
)
def test_a_token_does_not_depend_on_its_batch(random, width, rank):
    x, factor = random(1500, width) * random(1500, width).exp(), random(width, rank)
    whole = to_ranks(x, factor)
    for start, end in [(0, 1), (3, 20), (100, 356), (700, 957)]:
        assert torch.equal(to_ranks(x[start:end], factor), whole[start:end])


@gpu
@pytest.mark.parametrize(("width", "outputs"), [(8, 128), (1024, 3), (2048, 128), (5000, 40)])
def test_a_narrow_linear_gives_the_same_bits_in_any_batch(random, assert_accurate, width, outputs):
    x, weight = random(700, width) * random(700, width).exp(), random(outputs, width)
    whole = narrow_linear(x, weight)
    assert_accurate(whole, x.float() @ weight.float().t())
    for start, end in [(0, 1), (3, 20), (100, 356), (400, 657)]:
        assert torch.equal(narrow_linear(x[start:end], weight), whole[start:end])


@gpu
@pytest.mark.parametrize("in_fp32", [False, True])
@pytest.mark.parametrize("outputs", [(1,), (32, 32), (3, 21)], ids=str)
def test_two_weights_and_an_addend_give_the_bits_of_their_parts(random, outputs, in_fp32):
    x, addend = random(700, 1136), random(700, sum(outputs))
    weights = [random(rows, 1136) for rows in outputs]
    wanted = torch.cat([narrow_linear(x, weight) for weight in weights], dim=1).float() + addend
    for rows in (slice(None), slice(1), slice(3, 20), slice(100, 356)):
        found = narrow_linear(x[rows], *weights, addend=addend[rows], in_fp32=in_fp32)
        assert torch.equal(found, wanted[rows] if in_fp32 else wanted[rows].bfloat16())
