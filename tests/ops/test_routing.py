"""From a router's logits to rows that are sorted by expert, and back."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.ops.elementwise.fused_reference import SILU
from fp8lora.ops.experts import choose, routing
from fp8lora.ops.experts.routing import Routing
from fp8lora.ops.gemm import reference
from fp8lora.ops.gemm.quantize import Quantization


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize(("experts", "choices"), [(1, 1), (5, 5), (128, 8), (500, 32), (64, 33)])
def test_the_choice_and_its_gradient(random, experts, choices, is_normalized, dtype):
    logits = (4 * random(37, experts + 3, dtype=dtype)).round()[:, :experts]  # many ties, and -0
    chosen, weights = choose.choose(logits, choices, is_normalized)
    for own, row in zip(chosen.tolist(), logits.tolist(), strict=True):
        assert own == sorted(range(experts), key=lambda expert: -row[expert])[:choices]

    leaf, d_weights = logits.float().requires_grad_(), random(37, choices).float()
    wanted = leaf.softmax(1).gather(1, chosen)
    wanted = wanted / wanted.sum(1, keepdim=True) if is_normalized else wanted
    torch.testing.assert_close(weights, wanted)
    found = choose.choose_backward(d_weights, logits, chosen, weights, is_normalized)
    torch.testing.assert_close(found, *torch.autograd.grad(wanted, leaf, d_weights))


def test_logits_that_are_not_finite_still_choose_real_experts(device):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan] * 4, [-inf] * 4, [0, inf, nan, -inf]], device=device)
    assert choose.choose(logits, 3, True)[0].tolist() == [[0, 1, 2], [0, 1, 2], [2, 1, 0]]


def test_more_choices_than_experts_are_refused():
    with pytest.raises(ValueError, match="cannot choose 5 of 4 experts"):
        choose.choose(torch.zeros(1, 4), 5, True)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 43, 1500, 20001])
@pytest.mark.parametrize(("experts", "choices"), [(1, 1), (7, 3), (300, 8)])
def test_the_kernel_sorts_as_the_reference_does(tokens, experts, choices):
    chosen = (torch.rand(tokens, choices, device="cuda") ** 3 * experts).long()
    assert all(map(torch.equal, Routing.of(chosen, experts), routing._sort(chosen, experts)))


@pytest.mark.parametrize("width", [8, 16, 1168, 4224])
@pytest.mark.parametrize("copy", ["none", "rows", "blocks", "by expert"])
def test_gathering_and_combining(random, assert_accurate, width, copy):
    weights, chosen = random(40, 5).softmax(1).topk(3)
    route, x, scales = Routing.of(chosen, 5), random(40, width), random(5, width).float().exp()
    how = {"none": (), "rows": (width,), "blocks": (128,), "by expert": (width, scales)}[copy]
    found, rows = route.gather(x, Quantization(*how)), x[route.tokens]
    if how:
        own = scales[route.experts] if how[1:] else None
        rows, scale = reference.quantize_activations(rows, how[0], own)
        assert torch.equal(found.scale, scale)
    assert torch.equal(found.values.view(torch.uint8), rows.view(torch.uint8))

    y = random(120, width)
    assert torch.equal(x + route.combine(y, weights), route.combine(y, weights, onto=x))
    assert_accurate(route.combine(y), y.float()[route.places].sum(1))
    assert_accurate(
        route.combine(y, weights), (y.float()[route.places] * weights[..., None]).sum(1)
    )


@pytest.mark.parametrize(("tokens", "width"), [(1, 8192), (700, 264), (1500, 2048)])
def test_gathering_for_busy_and_idle_experts(random, tokens, width):
    chosen = (random(tokens, 4).float().sigmoid() ** 4 * 40).long() + 1
    route, x, scales = (
        Routing.of(chosen, 45),
        random(tokens, width),
        random(45, width).float().exp(),
    )
    x[-1, 9], x[tokens // 2] = torch.nan, 0
    found = route.gather(x, Quantization(width, scales))
    rows, scale = reference.quantize_activations(x[route.tokens], width, scales[route.experts])
    torch.testing.assert_close(found.scale, scale, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found.values.float(), rows.float(), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 9), st.integers(0, 99))
def test_routing_sorts_stably_and_undoes_itself(tokens, choices, count, seed):
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randint(count, (tokens, choices), generator=generator)
    route, x = Routing.of(chosen, count), torch.randn(tokens, 8, generator=generator)
    assert route.ends.tolist() == chosen.flatten().bincount(minlength=count).cumsum(0).tolist()
    pairs = list(zip(route.experts.tolist(), route.choices.tolist(), strict=True))
    assert pairs == sorted(pairs) and torch.equal(route.experts[route.places], chosen)
    weights = torch.rand(tokens, choices, generator=generator)
    back = route.combine(route.gather(x, Quantization()).values, weights)
    torch.testing.assert_close(back, x * weights.sum(1, keepdim=True))


@pytest.mark.parametrize("width", [8, 768, 2120])
@pytest.mark.parametrize("copy", ["none", "blocks", "by expert"])
def test_the_gates_backward_with_the_routers_weights(random, assert_accurate, width, copy):
    weights, chosen = random(9, 5).softmax(1).topk(3)
    route, dy, gates = Routing.of(chosen, 5), random(27, width), random(27, 2 * width)
    scales = random(5, 2 * width).float().exp()
    how = {"none": (), "blocks": (128,), "by expert": (2 * width, scales)}[copy]
    low = {"none": None, "blocks": random(27, 8), "by expert": random(27, 264)}[copy]
    found = route.swiglu_backward(dy, gates, weights, low, Quantization(*how), SILU)

    gates, weights = gates.float().requires_grad_(), weights.float().requires_grad_()
    weighted = route.by_row(weights) * F.silu(gates[:, :width]) * gates[:, width:]
    d_gates, d_weights = torch.autograd.grad(weighted, (gates, weights), dy.float())
    assert_accurate(found.weighted, weighted.detach())
    assert_accurate(found.d_gates.value, d_gates)
    torch.testing.assert_close(found.d_weights, d_weights, atol=1e-3, rtol=1e-4)
    if how:
        assert torch.equal(found.weighted_low, (route.by_row(weights) * low).to(low.dtype))
        own = scales[route.experts] if how[1:] else None
        q, scale = reference.quantize_activations(found.d_gates.value, how[0], own)
        assert torch.equal(found.d_gates.q.view(torch.uint8), q.view(torch.uint8))
        assert torch.equal(found.d_gates.scale, scale)
