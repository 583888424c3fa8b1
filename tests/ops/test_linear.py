import pytest
import torch

from fp8lora.ops.gemm import reference

ops = torch.ops.fp8lora
row_and_block = pytest.mark.parametrize("block_size", ["row", (128, 128)], ids=["row", "block"])
modes = pytest.mark.parametrize("mode", [("bf16", "exact"), ("fp8", "fp8")], ids="-".join)


def with_gradients(function, dy, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y, inputs, dy.to(y.dtype))


@pytest.mark.parametrize("block_size", ["row", "tensor", (128, 128), (64, 128), (128, 64)], ids=str)
@pytest.mark.parametrize(("tokens", "rank"), [(17, 8), (17, 3), (200, 96), (300, 16)])
def test_weight_only_matches_autograd(random, weight, assert_accurate, block_size, tokens, rank):
    w = weight(192, 576, block_size)
    inputs = random(tokens, 576), random(192), random(rank, 576) / 24, random(192, rank) / 4
    inputs += (random(tokens, 576),)
    dy = random(tokens, 192)

    def plain(x, bias, a, b, dropped=None):
        low = (x if dropped is None else dropped) @ a.t()
        return x @ reference.dequantize(*w, x.dtype).t() + bias + low @ b.t()

    def ours(x, bias, a, b, dropped=None):
        return ops.linear(x, *w, bias, a, b, "bf16", "exact", None, dropped)

    for used in (inputs[:4], inputs):
        exact = with_gradients(plain, dy, *(tensor.float() for tensor in used))
        results = with_gradients(ours, dy, *used), exact, with_gradients(plain, dy, *used)
        for triple in zip(*results, strict=True):
            assert_accurate(*triple)


@pytest.mark.parametrize("block_size", ["row", "tensor", (128, 128), (32, 32)], ids=str)
def test_fp8_modes_add_one_fp8_rounding(random, weight, assert_accurate, block_size):
    w, x, dy = weight(192, 576, block_size), random(64, 576), random(64, 192)
    value = reference.dequantize(*w)
    found = with_gradients(lambda x: ops.linear(x, *w, activations="fp8", backward="fp8"), dy, x)
    for result, operand, matrix in zip(found, (x, dy), (value.t(), value), strict=True):
        exact = operand.float() @ matrix
        assert_accurate(result, exact, operand.to(torch.float8_e4m3fn).float() @ matrix)
        assert (result - exact).norm() > 0.01 * exact.norm(), "the operand was not quantized"


@modes
@row_and_block
@pytest.mark.parametrize("tokens", [8, 300])
def test_special_tokens_stay_in_their_rows(random, weight, block_size, mode, tokens):
    w = weight(256, 256, block_size)
    a, b, clean = random(8, 256) / 16, random(256, 8), random(tokens, 256)
    odd = clean.clone()
    odd[0], odd[1], odd[2, 3], odd[3, 200], odd[4, 7] = 0, odd[1] * 1e-30, 1e4, torch.nan, torch.inf

    def run(x):
        return with_gradients(lambda x: ops.linear(x, *w, None, a, b, *mode), x, x)

    for found, expected in zip(run(odd), run(clean), strict=True):
        assert not found[0].any()
        assert (found[1].float() * 1e30 - expected[1]).norm() < 0.1 * expected[1].float().norm()
        assert found[2].isfinite().all()
        assert not found[3:5].isfinite().any()
        assert torch.equal(found[5:], expected[5:])


@modes
@row_and_block
def test_any_layout_gives_the_same_result(random, weight, block_size, mode):
    w, x = weight(64, 256, block_size), random(6, 256)
    expected = ops.linear(x, *w, None, None, None, *mode)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(6, 256)
    sliced = torch.nn.functional.pad(x, (3, 2))[:, 3:-2]
    for view in (x.t().contiguous().t(), shifted, sliced, x.view(2, 3, 256), x.half(), x.float()):
        found = ops.linear(view, *w, None, None, None, *mode)
        assert (found.dtype, found.shape[:-1]) == (view.dtype, view.shape[:-1])
        torch.testing.assert_close(found.bfloat16().view(6, 64), expected)
    torch.testing.assert_close(ops.linear(x[0], *w, None, None, None, *mode), expected[0])
    repeated = ops.linear(x[:1].expand(6, 256), *w, None, None, None, *mode)
    torch.testing.assert_close(repeated, expected[:1].expand(6, 64))


@modes
def test_no_tokens(random, weight, mode):
    w, inputs = weight(64, 128, "row"), (random(2, 0, 128), random(8, 128), random(64, 8))
    y, dx, da, db = with_gradients(
        lambda x, a, b: ops.linear(x, *w, None, a, b, *mode), random(2, 0, 64), *inputs
    )
    assert (y.shape, dx.shape) == ((2, 0, 64), (2, 0, 128))
    assert not da.any() and not db.any()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@modes
@row_and_block
@pytest.mark.parametrize("tokens", [4, 300])
def test_side_stream_and_cuda_graph(random, weight, block_size, mode, tokens):
    w = weight(256, 2048, block_size)
    x, a, b, dy = random(tokens, 2048), random(16, 2048), random(256, 16), random(tokens, 256)

    def run():
        return with_gradients(lambda *t: ops.linear(t[0], *w, None, *t[1:], *mode), dy, x, a, b)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_the_side = run()
    stream.synchronize()
    torch.testing.assert_close(on_the_side, run(), rtol=0, atol=0)
    with torch.cuda.graph(graph, stream=stream):
        captured = run()
    for tensor in (x, a, b, dy):
        tensor.normal_()
    graph.replay()
    torch.testing.assert_close(captured, run(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("device", ["cuda:1"])
def test_a_device_other_than_the_current_one(random, weight):
    (qdata, scale, block_size), x = weight(64, 128, "row"), random(4, 128)
    expected = ops.linear(x.to("cuda:0"), qdata.to("cuda:0"), scale.to("cuda:0"), block_size)
    assert torch.equal(ops.linear(x, qdata, scale, block_size).to("cuda:0"), expected)
