import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.ops.gemm import reference

ops = torch.ops.fp8lora
gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def assert_identical(found, expected):
    assert torch.equal(found[1], expected[1])
    assert torch.equal(found[0].view(torch.uint8), expected[0].view(torch.uint8))


@gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "block_size", [(1, 1544), (200, 1544), (128, 128), (64, 128), (32, 32), (7, 5), (999, 9999)]
)
def test_weights_match_the_reference_bit_for_bit(random, dtype, block_size):
    w = random(200, 1544, dtype=dtype)
    assert_identical(ops.quantize(w, block_size), reference.quantize(w, block_size))


@gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(0, 64), (1, 8), (17, 576), (33, 4096), (3, 51200), (5, 37)])
@pytest.mark.parametrize("grouped", [False, True])
def test_activations_match_the_reference_bit_for_bit(random, dtype, shape, grouped):
    x, group = random(*shape, dtype=dtype), 128 if grouped else shape[1]
    column_scale = random(shape[1], dtype=torch.float32).exp() * 1e-6
    for options in [(None, None), (column_scale, None), (None, 1.5)]:
        expected = reference.quantize_activations(x, group, *options)
        assert_identical(ops.quantize_activations(x, group, *options), expected)


@pytest.mark.parametrize("bound", [None, 1.5])
@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("group", [128, 300])
def test_each_group_of_a_token_is_scaled_by_its_largest(random, group, is_folded, bound):
    x, column_scale = random(7, 300), random(300).float().exp() if is_folded else None
    q, scale = ops.quantize_activations(x, group, column_scale, bound)
    x = (x * column_scale).bfloat16() if is_folded else x
    parts = (t.cpu().float().split(group, 1) for t in (x, q))
    for values, found, own in zip(*parts, scale.cpu().t(), strict=True):
        largest = values.abs().amax(1).clamp(max=bound or torch.inf)
        torch.testing.assert_close(own, largest / 448)
        wanted = (values / own[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(found, wanted.float())


def test_no_tokens(random):
    q, scale = ops.quantize_activations(random(0, 300), 128)
    assert (q.shape, scale.shape) == ((0, 300), (0, 3))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    block_size=st.tuples(st.integers(1, 48), st.integers(1, 48)),
    exponent=st.integers(-30, 30),
    seed=st.integers(0, 2**31),
)
def test_error_is_within_half_a_step(shape, block_size, exponent, seed):
    w = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    qdata, scale = ops.quantize(w, block_size)
    each = scale.repeat_interleave(block_size[0], 0).repeat_interleave(block_size[1], 1)
    each = each[: shape[0], : shape[1]]
    value = reference.dequantize(qdata, scale, block_size)
    assert torch.equal(value, qdata.float() * each)
    # Three mantissa bits, and subnormals 2^-9 apart.
    assert ((value - w).abs() <= 1.001 * torch.maximum(w.abs() / 16, each / 1024)).all()
    assert qdata.float().abs().max() == 448


def test_every_finite_byte_decodes(device):
    qdata = torch.arange(256, device=device).to(torch.uint8).view(torch.float8_e4m3fn).view(16, 16)
    finite = qdata.float().isfinite()
    one, eye = torch.ones(1, 1, device=device), torch.eye(16, device=device).bfloat16()
    forward = ops.gemm(eye, None, qdata, one, (16, 16)).t()
    backward = ops.gemm_backward(eye, None, qdata, one, (16, 16))
    for found in (reference.dequantize(qdata, one, (16, 16)), forward, backward):
        assert torch.equal(found.float()[finite], qdata.float()[finite])


@pytest.mark.parametrize("block_size", [(1, 256), (128, 128), (256, 256)])
def test_zeros_tiny_values_and_an_outlier(random, block_size):
    w = random(256, 256)
    w[:128, :128], w[128:], w[5] = 0, w[128:] * 1e-30, 0
    w[0, 200] = 1e4
    value = reference.dequantize(*ops.quantize(w, block_size), block_size)
    assert value.isfinite().all()
    assert not value[:128, :128].any()
    assert value[0, 200].item() == pytest.approx(w[0, 200].item())
    if block_size[0] < 256:
        torch.testing.assert_close(value[128:], w[128:].float(), rtol=1 / 16, atol=1e-34)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("block_size", [(1, 256), (128, 128), (256, 256)])
def test_a_weight_that_is_not_finite_shows_in_its_scale(random, bad, block_size):
    w = random(256, 256)
    w[200, 200] = bad
    assert (~ops.quantize(w, block_size)[1].isfinite()).sum() == 1
