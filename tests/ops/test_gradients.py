"""A gradient through a public op is right, or is an error: eager and compiled alike."""

import pytest
import torch
import torch.nn.functional as F

ops = torch.ops.fp8lora
either_way = pytest.mark.parametrize(
    "prepare",
    [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")],
    ids=["eager", "compiled"],
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def targets(logits):
    return torch.arange(len(logits), device=logits.device)


def plain_rotary(qkv, q_weight, k_weight, cos, sin):
    def turn(x, weight):
        x = F.rms_norm(x, (64,), weight, 1e-6)
        return x * cos[:, :, None] + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin[:, :, None]

    return turn(qkv[:, :, :2], q_weight), turn(qkv[:, :, 2:3], k_weight)


def plain_logprobs(logits):
    distribution = torch.distributions.Categorical(logits=2 * (logits / 2).tanh() / 0.7)
    return distribution.log_prob(targets(logits)), distribution.entropy()


# The inputs' shapes, the op, and the same in torch's own functions.
CASES = {
    "swiglu": (
        [(5, 256)],
        lambda x: ops.swiglu(x, 128)[:1],
        lambda x: [F.silu(x[:, :128]) * x[:, 128:]],
    ),
    "rms_norm": (
        [(5, 128), (128,)],
        lambda x, w: ops.rms_norm(x, None, w, 1e-6)[1:2],
        lambda x, w: [F.rms_norm(x, (128,), w, 1e-6)],
    ),
    "rms_norm with a residual": (
        [(5, 128), (5, 128), (128,)],
        lambda x, r, w: ops.rms_norm(x, r, w, 1e-6, 128)[:2],
        lambda x, r, w: (x + r, F.rms_norm(x + r, (128,), w, 1e-6)),
    ),
    "norm_rotary": (
        [(1, 5, 4, 64), (64,), (64,), (1, 5, 64), (1, 5, 64)],
        lambda *inputs: ops.norm_rotary(*inputs, 2, 1e-6),
        plain_rotary,
    ),
    "logprobs": (
        [(5, 64)],
        lambda x: ops.logprobs(x, targets(x), 0.7, True)[:1],
        lambda x: [-F.cross_entropy(x / 0.7, targets(x), reduction="none")],
    ),
    "logprobs_and_entropy": (
        [(5, 64)],
        lambda x: ops.logprobs_and_entropy(x, targets(x), 0.7, False, 2.0)[::2],
        plain_logprobs,
    ),
}


@either_way
@pytest.mark.parametrize("name", CASES)
def test_a_stage_has_the_right_gradient(name, prepare, random):
    shapes, ours, plain = CASES[name]
    inputs = [random(*shape, dtype=torch.float32).requires_grad_() for shape in shapes]
    wanted = plain(*inputs)
    dys = [torch.randn_like(y) for y in wanted]
    torch.testing.assert_close(
        torch.autograd.grad(prepare(ours)(*inputs), inputs, dys),
        torch.autograd.grad(wanted, inputs, dys),
    )


@either_way
def test_an_fp8_copy_that_is_only_returned_is_no_obstacle(prepare, random, assert_accurate):
    x, dy = random(5, 256).requires_grad_(), random(5, 128)
    y, _, _ = prepare(lambda x: ops.swiglu(x, 128))(x)
    (found,) = torch.autograd.grad(y, x, dy)
    with torch.no_grad():
        assert_accurate(found, ops.swiglu_backward(dy.float(), x.float())[0])


@either_way
@pytest.mark.parametrize("name", ["gemm", "quantize_activations", "swiglu", "swiglu_backward"])
def test_any_other_gradient_is_an_error(name, prepare, random, weight):
    x, w = random(5, 256).requires_grad_(), weight(256, 256, "row")
    run = {
        "gemm": lambda x: x + ops.gemm(*ops.rms_norm(x, None, x[0], 1e-6, 256)[2:], *w),
        "quantize_activations": lambda x: ops.quantize_activations(x, 256)[1],
        "swiglu": lambda x: ops.swiglu(x, 128)[1].float(),
        "swiglu_backward": lambda x: ops.swiglu_backward(x[:, :128], x)[0],
    }[name]
    y = prepare(run)(x)
    with pytest.raises(NotImplementedError, match=f"fp8lora.{name} that has none"):
        y.sum().backward()


@either_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_linear_under_autocast(dtype, prepare, random, weight, device):
    w, x, dy = weight(128, 256, "row"), random(2, 3, 256).to(dtype), random(2, 3, 128)
    adapter = [random(*shape).float().requires_grad_() for shape in ((8, 256), (128, 8))]
    with torch.autocast(device, torch.bfloat16):
        found = prepare(lambda a, b: ops.linear(x, *w, None, a, b, lora_input=2 * x))(*adapter)
    narrow = [matrix.bfloat16() for matrix in adapter]
    wanted = ops.linear(x.bfloat16(), *w, None, *narrow, lora_input=2 * x.bfloat16())
    results = [(y, *torch.autograd.grad(y, adapter, dy)) for y in (found, wanted)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
