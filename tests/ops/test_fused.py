"""Each fused op against autograd through transformers' own modules, in fp32."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from fp8lora.ops import reference, stages
from fp8lora.ops.quantize import Quantization

ops = torch.ops.fp8lora
EPS = 1e-6
quantizations = pytest.mark.parametrize("kind", ["none", "row", "grouped", "folded"])


def quantization(kind, random, width):
    column_scale = random(width, dtype=torch.float32).exp() if kind == "folded" else None
    return {"none": 0, "grouped": 128}.get(kind, width), column_scale


def assert_copy_is_right(result, q, scale, how):
    if how[0] == 0:
        assert q.numel() == scale.numel() == 0
        return
    expected = reference.quantize_activations(result, *how)
    assert torch.equal(q.float(), expected[0].float())
    assert torch.equal(scale, expected[1])


def in_fp32(function, x, *dy):
    x = x.float().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, x, [grad.float() for grad in dy])[0]


@quantizations
@pytest.mark.parametrize("width", [576, 4096, 8200])
def test_rms_norm(random, assert_accurate, width, kind):
    x, residual, dy, d_total = (random(9, width) for _ in range(4))
    weight, how = random(width), quantization(kind, random, width)
    total, *normed = ops.rms_norm(x, residual, weight, EPS, *how)
    assert torch.equal(total, x + residual)
    assert torch.equal(ops.rms_norm(total, None, weight, EPS)[1], normed[0])
    gradient = ops.rms_norm_backward(dy, total, d_total, weight, EPS, *how)
    y, dx = in_fp32(lambda x: F.rms_norm(x, (width,), weight.float(), EPS), total, dy)
    for found, exact in ((normed, y), (gradient, dx + d_total)):
        assert_accurate(found[0], exact)
        assert_copy_is_right(*found, how)


@quantizations
@pytest.mark.parametrize("width", [200, 1536, 12288, 25600])
def test_swiglu(random, assert_accurate, width, kind):
    gate_up, dy = 3 * random(5, 2 * width), random(5, width)
    gate_up[0, :2] = torch.tensor([-200, 200])
    y, dx = in_fp32(lambda x: F.silu(x[:, :width]) * x[:, width:], gate_up, dy)
    for op, inputs, exact in (
        (ops.swiglu, (gate_up,), y),
        (ops.swiglu_backward, (dy, gate_up), dx),
    ):
        how = quantization(kind, random, exact.shape[1])
        found = op(*inputs, *how)
        assert_accurate(found[0], exact)
        assert_copy_is_right(*found, how)
    in_place = stages.swiglu_backward(dy, gate_up, Quantization(*how), in_place=True).as_results()
    assert in_place[0] is gate_up
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(in_place, found, strict=True))


@quantizations
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("q_heads", "k_heads", "dim", "tables"), [(9, 3, 64, 1), (32, 8, 128, 2), (2, 1, 96, 1)]
)
def test_norm_rotary(random, assert_accurate, q_heads, k_heads, dim, tables, normed, kind):
    counts = [q_heads, k_heads, k_heads]
    qkv, cos, sin = random(2, 5, sum(counts), dim), random(tables, 5, dim), random(tables, 5, dim)
    weights = [random(dim) if normed else None for _ in range(2)]
    dy = [random(2, heads, 5, dim).transpose(1, 2) for heads in counts]

    def stock(qkv):
        q, k, v = qkv.split(counts, dim=2)
        if normed:
            q, k = (
                F.rms_norm(x, (dim,), w.float(), EPS) for x, w in zip((q, k), weights, strict=True)
            )
        return *apply_rotary_pos_emb(q, k, cos.float(), sin.float(), unsqueeze_dim=2), v

    (q, k, _), dx = in_fp32(stock, qkv, *dy)
    found = ops.norm_rotary(qkv, *weights, cos, sin, q_heads, EPS)
    assert_accurate(found[0], q)
    assert_accurate(found[1], k)
    how = quantization(kind, random, sum(counts) * dim)
    gradient = ops.norm_rotary_backward(*dy, qkv, *weights, cos, sin, EPS, *how)
    assert_accurate(gradient[0], dx.view(10, -1))
    assert_copy_is_right(*gradient, how)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("vocabulary", [64, 50257, 151936])
def test_logprobs(random, assert_accurate, vocabulary, temperature):
    logits = 4 * random(6, vocabulary)
    logits[1, 1:9] = -torch.inf
    targets = torch.tensor([0, 9, 20, 31, 63, vocabulary - 1], device=logits.device)

    def stock(logits):
        return (logits / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]

    exact, exact_gradient = in_fp32(stock, logits, torch.ones_like(targets))
    chosen, gradient = ops.logprobs(logits, targets, temperature, True)
    torch.testing.assert_close(chosen, exact)
    assert_accurate(gradient, exact_gradient)
    assert torch.equal(ops.logprobs(logits, targets, temperature, False)[0], chosen)

    *others, entropy = ops.logprobs_and_entropy(logits, targets, temperature, True)
    assert all(map(torch.equal, others, (chosen, gradient)))
    distribution = torch.distributions.Categorical(logits=logits.double() / temperature)
    torch.testing.assert_close(entropy.double(), distribution.entropy(), atol=1e-4, rtol=0)


def test_norm_rotary_to_cache_writes_what_the_trainer_computes(random, device):
    qkv, dim = random(1, 21, 9 + 2 * 3, 64), 64
    rotary = stages.Rotary(random(dim), random(dim), random(1, 21, dim), random(1, 21, dim), 1e-6)
    cache = torch.zeros(4, 16, 3, 2 * dim, device=device, dtype=torch.bfloat16)
    slots = torch.randperm(64, device=device)[:21]
    slots[-2:] = -1
    found = stages.norm_rotary_to_cache(qkv, rotary, 9, *cache.split(dim, -1), slots)

    q, k = stages.norm_rotary(qkv, rotary, 9)
    expected = torch.zeros_like(cache).flatten(0, 1)
    expected[slots[:-2]] = torch.cat([k, qkv[:, :, -3:]], -1)[0, :-2]
    assert torch.equal(found, q)
    assert torch.equal(cache.flatten(0, 1), expected)
