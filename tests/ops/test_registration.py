"""Every op passes `opcheck` and composes with `torch.compile` and CUDA graphs."""

import logging
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, is_concrete_int
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8lora.ops import backend

ops = torch.ops.fp8lora
NAMES = sorted(
    name.removeprefix("fp8lora::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("fp8lora::") and not name.startswith("fp8lora::_")
)


@pytest.fixture
def arguments(random, weight, device):
    w, x, dy = weight(128, 256, (128, 128)), random(5, 256), random(5, 128)
    rotary = (random(1, 5, 4, 64), random(64), random(64), random(1, 5, 64), random(1, 5, 64))
    trained = [t.requires_grad_() for t in (random(128), random(8, 256), random(128, 8))]
    stack = w[0].repeat(2, 1, 1), w[1].repeat(2, 1, 1), w[2]
    ends = torch.tensor([2, 5], dtype=torch.int32, device=device)
    return {
        "grouped_gemm": (x, None, *stack, ends, random(5, 8), random(2, 128, 8)),
        "grouped_gemm_backward": (dy, None, *stack, ends),
        "quantize": (x, (128, 128)),
        "quantize_activations": (x, 128),
        "gemm": (*ops.quantize_activations(x, 128), *w, random(128), random(5, 8), random(128, 8)),
        "gemm_backward": (dy, None, *w),
        "linear": (random(2, 3, 256).requires_grad_(), *w, *trained, "fp8", "fp8"),
        "rms_norm": (x, random(5, 256), random(256), 1e-6, 128),
        "rms_norm_backward": (x, random(5, 256), random(5, 256), random(256), 1e-6),
        "swiglu": (x, 128),
        "swiglu_backward": (dy, x, 256),
        "norm_rotary": (*rotary, 2, 1e-6),
        "norm_rotary_backward": (*(random(1, 5, n, 64) for n in (2, 1, 1)), *rotary, 1e-6, 256),
        "logprobs": (x, torch.arange(5, device=device), 0.7, True),
        "logprobs_and_entropy": (x, torch.arange(5, device=device), 0.7, True),
    }


def assert_equal(found, expected):
    widened = tree_map_only(torch.Tensor, lambda t: t.float(), (found, expected))
    torch.testing.assert_close(*widened, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(arguments, name, monkeypatch):
    # opcheck looks for mutated inputs with allclose, which has no FP8 kernel.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.float(), b.float(), **k))
    results = torch.library.opcheck(getattr(ops, name).default, arguments[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kernels", backend.KERNELS)
@pytest.mark.parametrize("name", NAMES)
def test_tracing_leaves_the_number_of_tokens_open(arguments, name, kernels, request):
    real = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments[name])
    wanted = tree_leaves(getattr(ops, name)(*real))
    request.addfinalizer(lambda: backend.set_kernels("auto"))
    backend.set_kernels(kernels)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fakes = tree_map_only(torch.Tensor, mode.from_tensor, real)
        found = tree_leaves(getattr(ops, name)(*fakes))
    tokens = fakes[0].shape[1 if name.startswith("norm_rotary") else 0]
    assert not is_concrete_int(tokens)
    for fake, result in zip(found, wanted, strict=True):
        assert (fake.shape, fake.dtype, fake.device) == (result.shape, result.dtype, result.device)


def test_all_compile_into_one_graph(arguments, device):
    def run():
        return [getattr(ops, name)(*arguments[name]) for name in NAMES]

    compiler = "inductor" if device == "cuda" else "aot_eager"
    assert_equal(torch.compile(run, fullgraph=True, backend=compiler)(), run())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@torch.no_grad()
def test_all_replay_in_a_cuda_graph(arguments):
    expected = [getattr(ops, name)(*arguments[name]) for name in NAMES]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [getattr(ops, name)(*arguments[name]) for name in NAMES]
    graph.replay()
    assert_equal(found, expected)


def test_the_reference_says_so_once(caplog):
    backend.has_kernels.cache_clear()
    backend.say_once.cache_clear()
    with caplog.at_level(logging.WARNING, "fp8lora"):
        for _ in range(2):
            ops.quantize_activations(torch.ones(8, 8), 8)
    assert caplog.text.count("plain-PyTorch reference") == 1


@pytest.mark.gpu
def test_a_missing_extension_is_an_error_on_hopper(monkeypatch):
    monkeypatch.setitem(sys.modules, "fp8lora._C", None)
    backend.has_kernels.cache_clear()
    with pytest.raises(RuntimeError, match="reinstall"):
        ops.quantize(torch.ones(8, 8, device="cuda"), (1, 8))
