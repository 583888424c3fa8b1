"""An FP8Tensor in code that was written for ordinary weights."""

import contextlib
import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fp8lora.tensor import FP8Tensor, quantize

N, K = 160, 272
quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.fixture(params=[contextlib.nullcontext, torch.inference_mode], ids=["eager", "inference"])
def mode(request):
    return request.param


def make_weight(scaling="block", device="cpu", shape=(N, K), **options):
    magnitudes = torch.logspace(-2, 0, shape[0])[:, None] * torch.logspace(0, -1, shape[1])
    return quantize((torch.randn(shape) * magnitudes).to(device), scaling, **options)


def same_storage_format(a, b):
    return (
        a.block_size == b.block_size
        and torch.equal(a.qdata.view(torch.uint8).cpu(), b.qdata.view(torch.uint8).cpu())
        and a.scale.dtype == b.scale.dtype == torch.float32
        and torch.equal(a.scale.cpu(), b.scale.cpu())
    )


def relative_error(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


@quick
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    block=st.tuples(st.integers(1, 48), st.integers(1, 48)),
    scaling=st.sampled_from(["row", "block", "tensor"]),
    exponent=st.integers(-30, 20),
)
def test_quantizing_is_within_half_a_step_and_idempotent(shape, block, scaling, exponent):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 10.0**exponent
    weight = quantize(values, scaling, block_size=block)
    bn, bk = weight.block_size
    scales = weight.scale.repeat_interleave(bn, 0).repeat_interleave(bk, 1)[: shape[0], : shape[1]]
    half_step = torch.maximum(values.abs() / 16, scales * 2.0**-10)
    assert ((weight.dequantize() - values).abs() <= half_step * 1.001).all()
    again = quantize(weight.dequantize(), scaling, block_size=block)
    assert torch.equal(again.qdata.view(torch.uint8), weight.qdata.view(torch.uint8))


@pytest.mark.parametrize(
    ("call", "error", "word"),
    [
        (lambda: quantize(torch.ones(4)), ValueError, "matrix"),
        (lambda: quantize(torch.ones(4, 4), "rows"), ValueError, "scaling"),
        (lambda: quantize(torch.ones(4, 4), "block", block_size=(0, 4)), ValueError, "block_size"),
        (lambda: quantize(torch.ones(4, 4), "block", block_size=128), ValueError, "block_size"),
        (lambda: quantize(torch.ones(4, 4).int()), TypeError, "dtype"),
        (lambda: quantize(torch.ones(4, 4), activations="int8"), ValueError, "activations"),
        (lambda: quantize(make_weight()), TypeError, "already"),
    ],
)
def test_bad_arguments_are_named(call, error, word):
    with pytest.raises(error, match=word):
        call()


@pytest.mark.parametrize("shape", [[], [1], [1, 1]])
def test_one_scale_may_have_any_shape(shape):
    weight = make_weight("tensor")
    rebuilt = FP8Tensor(weight.qdata, weight.scale.reshape(shape), (N, K))
    assert same_storage_format(rebuilt, weight)


# Each spelling, with x [M, K] and g [M, N], and the product that it should give.
FORWARD = {
    "linear": lambda x, w: F.linear(x, w),
    "linear-keywords": lambda x, w: F.linear(input=x, weight=w, bias=None),
    "linear-3d": lambda x, w: F.linear(x.view(2, -1, K).transpose(0, 1), w).transpose(0, 1),
    "linear-left": lambda x, w: F.linear(w, x).t(),
    "operator": lambda x, w: x @ w.T,
    "matmul": lambda x, w: torch.matmul(x, w.transpose(0, 1)),
    "mm": lambda x, w: torch.mm(x, w.t()),
    "aten": lambda x, w: torch.ops.aten.mm.default(x, w.permute(1, 0)),
    "left": lambda x, w: w.mm(x.t()).t(),
    "left-3d": lambda x, w: (w @ x.view(2, -1, K).mT).mT,
    "out": lambda x, w: torch.matmul(x, w.mT, out=x.new_empty(0)),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(N), x, w.t()),
    "addmm_": lambda x, w: x.new_zeros(len(x), N).addmm_(x, w.t()),
}
BACKWARD = {
    "operator": lambda g, w: g @ w,
    "mm": lambda g, w: g.mm(w),
    "3d": lambda g, w: g.view(2, -1, N) @ w,
    "linear": lambda g, w: F.linear(g, w.t()),
    "left": lambda g, w: (w.t() @ g.t()).t(),
    "addmm": lambda g, w: torch.addmm(g.new_zeros(K, 1), w.t(), g.t()).t(),
    "addmm_": lambda g, w: g.new_zeros(len(g), K).addmm_(g, w),
}


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize(("activations", "backward"), [("fp8", "exact"), ("bf16", "fp8")])
def test_every_spelling_of_a_product_is_the_op(scaling, activations, backward, mode, device):
    weight = make_weight(scaling, device, activations=activations, backward=backward)
    x = torch.randn(6, K, device=device, dtype=torch.bfloat16, requires_grad=True)
    g = torch.randn(6, N, device=device, dtype=torch.bfloat16)
    stored = (weight.qdata, weight.scale, weight.block_size)
    y = torch.ops.fp8lora.linear(x, *stored, activations=activations, backward=backward)
    (dx,) = torch.autograd.grad(y, x, g)
    with mode():
        for name, product in FORWARD.items():
            assert torch.equal(product(x.detach(), weight).reshape(6, N), y), name
        for name, product in BACKWARD.items():
            assert torch.equal(product(g, weight).reshape(6, K), dx), name
    for name in ("linear", "operator", "left", "addmm", "addmm_"):
        assert torch.equal(torch.autograd.grad(FORWARD[name](x, weight), x, g)[0], dx), name


def test_addmm_coefficients_and_gradient_of_the_backward_product():
    weight = make_weight(activations="bf16")
    g, addend = torch.randn(5, N, requires_grad=True), torch.randn(5, K)
    found, wanted = (
        torch.addmm(addend, g, w, beta=0.5, alpha=-2) for w in (weight, weight.dequantize())
    )
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, g, addend) for y in (found, wanted)))
    assert torch.addmm(addend * torch.nan, g, weight, beta=0).isfinite().all()


def test_products_with_a_vector():
    weight, x, g = make_weight(activations="bf16"), torch.randn(K), torch.randn(N)
    values = weight.dequantize()
    torch.testing.assert_close((weight @ x, g @ weight), (values @ x, g @ values))


def test_autocast_sets_the_output_dtype(device):
    weight, x = make_weight(device=device), torch.randn(3, K, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert F.linear(x, weight, torch.zeros(N, device=device)).dtype == torch.bfloat16


slices = st.builds(
    slice, *[st.none() | st.integers(-45, 45)] * 2, st.sampled_from([None, None, 2, 5])
)


@quick
@given(
    rows=slices,
    columns=slices,
    block=st.sampled_from([(1, 40), (24, 40), (8, 16), (5, 7), (32, 64)]),
    transpose=st.booleans(),
)
def test_a_slice_has_exactly_the_sliced_values(rows, columns, block, transpose):
    weight = make_weight(shape=(24, 40), block_size=block, activations="bf16")
    weight = weight.t() if transpose else weight
    part, wanted = weight[rows, columns], weight.dequantize()[rows, columns]
    assert isinstance(part, FP8Tensor) and part.shape == wanted.shape
    if wanted.numel():
        assert torch.equal(part.dequantize(), wanted)
        x = torch.randn(3, part.shape[1])
        torch.testing.assert_close(F.linear(x, part), F.linear(x, wanted))


@pytest.mark.parametrize("created_in", [contextlib.nullcontext, torch.inference_mode])
def test_views_and_copies(created_in, mode, device):
    with created_in():
        weight = make_weight(device=device)
    values = weight.dequantize()
    with mode():
        for same in (weight.detach(), weight.clone(), weight.data, weight.t().t(), weight[...]):
            assert same_storage_format(same, weight)
        for cast in (weight.to(torch.bfloat16), weight.half(), weight.cpu(), weight.contiguous()):
            assert same_storage_format(cast, weight)
        assert weight.to(device, torch.bfloat16).dtype == torch.bfloat16
        assert weight[128:].qdata.data_ptr() == weight.qdata[128:].data_ptr()
        assert torch.equal(weight[-3], values[-3]) and weight[5, 7] == values[5, 7]
        assert torch.equal(torch.cat([part.dequantize() for part in weight.chunk(3)]), values)
        assert torch.equal(weight.t().contiguous().dequantize(), values.t())
        assert torch.equal(weight + values, 2 * values)


def test_clone_owns_its_bytes():
    weight = make_weight()
    assert weight.clone().qdata.data_ptr() != weight.qdata.data_ptr()


def layer_with(weight):
    layer = nn.Linear(K, N, device=weight.device)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def test_module_conversions_keep_bytes_and_scales(device):
    weight = make_weight(device=device, activations="bf16", backward="fp8")
    layer = layer_with(weight)
    for convert in (nn.Module.bfloat16, nn.Module.float, nn.Module.cpu, copy.deepcopy):
        layer = convert(layer)
        assert isinstance(layer.weight, nn.Parameter) and not layer.weight.requires_grad
        assert same_storage_format(layer.weight, weight)
        assert (layer.weight.dtype, layer.weight.device) == (layer.bias.dtype, layer.bias.device)
        assert (layer.weight.activations, layer.weight.backward) == ("bf16", "fp8")
    assert layer.weight.qdata.data_ptr() != weight.qdata.data_ptr()


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip(assign):
    source, target, file = layer_with(make_weight()), layer_with(make_weight()), io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    target.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    assert same_storage_format(target.weight, source.weight)

    ordinary = nn.Linear(K, N)
    ordinary.load_state_dict(source.state_dict())
    assert torch.equal(ordinary.weight, source.weight.dequantize())
    with pytest.raises(RuntimeError, match=r"fp8lora\.quantize"):
        target.load_state_dict(nn.Linear(K, N).state_dict())


def test_assigning_data(mode):
    parameter, other = nn.Parameter(make_weight(), requires_grad=False), make_weight("row")
    with mode():
        parameter.data = other.to(torch.bfloat16)
        assert same_storage_format(parameter, other) and parameter.dtype == torch.bfloat16
        with pytest.raises(TypeError, match="quantize"):
            parameter.data = other.dequantize()
    x = torch.randn(2, K, requires_grad=True)
    assert torch.equal(F.linear(x, parameter), F.linear(x, other))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("sin", torch.sin),
        ("mul", lambda w: w * 2),
        ("add", lambda w: w + 1),
        ("add_", lambda w: w.add_(torch.ones(N, K))),
        ("cat", lambda w: torch.cat([w, w])),
        ("view", lambda w: w.view(2, N // 2, K)),
        ("int8", lambda w: w.to(torch.int8)),
        ("matmul", lambda w: w @ w.t()),
        ("copy_", lambda w: w[:128].copy_(w[:128].clone())),
    ],
)
def test_an_unsupported_op_raises_with_its_name(name, call, mode):
    weight = make_weight()
    with mode(), pytest.raises(NotImplementedError, match=name):
        call(weight)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_compiles_without_graph_breaks(scaling, device):
    layer = layer_with(make_weight(scaling, device, backward="fp8"))

    def round_trip(x):
        return (layer(x) @ layer.weight) @ layer.weight.t()

    x = torch.randn(4, K, device=device, requires_grad=True)
    found, wanted = torch.compile(round_trip, fullgraph=True, backend="aot_eager")(x), round_trip(x)
    assert torch.equal(found, wanted)
    assert relative_error(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, wanted))) < 1e-6
