"""Each fused op against autograd through transformers' own modules, in fp32."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from fp8lora.ops.attention.causal import padded_dim
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta.convolution import convolve, convolve_backward
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import GELU_TANH
from fp8lora.ops.elementwise.output_gate import OutputGate
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.elementwise.streams import Streams
from fp8lora.ops.gemm import reference
from fp8lora.ops.gemm.quantize import Quantization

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
    assert gradient.is_contiguous()
    assert torch.equal(ops.logprobs(logits, targets, temperature, False)[0], chosen)

    *others, entropy = ops.logprobs_and_entropy(logits, targets, temperature, True)
    assert all(map(torch.equal, others, (chosen, gradient)))
    distribution = torch.distributions.Categorical(logits=logits.double() / temperature)
    torch.testing.assert_close(entropy.double(), distribution.entropy(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("vocabulary", [8200, 8195])
def test_capped_logprobs(random, assert_accurate, vocabulary):
    logits = 20 * random(6, 8200)
    logits[:, vocabulary:] = torch.nan  # the padding of an aligned row has no say
    logits = logits[:, :vocabulary]
    targets = logits.argsort()[:, -3]

    def stock(logits):
        return (30 * (logits / 30).tanh() / 0.7).log_softmax(-1)

    every, _ = in_fp32(stock, logits, logits)
    exact, gradient = in_fp32(
        lambda x: stock(x).gather(1, targets[:, None])[:, 0], logits, torch.ones_like(targets)
    )
    found = ops.logprobs_and_entropy(logits, targets, 0.7, True, 30.0)
    torch.testing.assert_close(found[0], exact, atol=1e-4, rtol=0)
    assert_accurate(found[1], gradient)
    torch.testing.assert_close(found[2], -(every * every.exp()).sum(-1), atol=1e-4, rtol=0)


def test_a_norm_with_an_offset(random, assert_accurate):
    x, dy, weight = random(9, 3840), random(9, 3840), 0.1 * random(3840)
    y, dx = in_fp32(lambda x: F.rms_norm(x, (3840,), 1 + weight.float(), EPS), x, dy)
    arguments = weight, EPS, Quantization(), 1.0
    assert_accurate(stages.rms_norm(x, None, *arguments)[1].value, y)
    assert_accurate(stages.rms_norm_backward(dy, x, None, *arguments).value, dx)


def test_gelu(random, assert_accurate):
    gate_up, dy = 3 * random(5, 400), random(5, 200)
    gate_up[0, :2] = torch.tensor([-200, 200])
    y, dx = in_fp32(lambda x: F.gelu(x[:, :200], approximate="tanh") * x[:, 200:], gate_up, dy)
    assert_accurate(stages.swiglu(gate_up, Quantization(), GELU_TANH).value, y)
    assert_accurate(stages.swiglu_backward(dy, gate_up, Quantization(), GELU_TANH).value, dx)


# Head size, how much of it turns, what a norm spans, and whether it has an offset, a scale, gates.
ROTARIES = {
    "plain": (64, 64, "head", False),
    "partial": (128, 96, None, False),
    "none": (128, 0, None, False),
    "odd size": (80, 80, "head", False),
    "spanning": (128, 128, "all", False),
    "gated": (256, 64, "head", True),
    "everything": (168, 32, "all", True),
    "wide": (512, 512, "head", False),
    "wide, with everything": (328, 96, "all", True),
}


@pytest.fixture(params=ROTARIES)
def rotary(request, random):
    """With its `qkv`, for 9 query heads and 3 key heads."""
    dim, turned, span, is_fancy = ROTARIES[request.param]
    weights = [span and random(dim * (count if span == "all" else 1)) for count in (9, 3)]
    extras = (1.0, random(1, 21).exp(), True) if is_fancy else ()
    rotary = Rotary(9, *random(2, 1, 21, turned), *weights, EPS, *extras)
    return rotary, random(2, 21, 15 + 9 * is_fancy, dim)


@pytest.mark.parametrize("kind", ["row", "grouped"])
def test_a_familys_rotary(random, assert_accurate, rotary, kind):
    rotary, qkv = rotary
    turned, dim = rotary.cos.shape[2], qkv.shape[3]

    def turn(x, weight):
        if weight is not None:
            rows = x.reshape(-1, len(weight))
            x = F.rms_norm(rows, weight.shape, weight.float() + rotary.offset, EPS).view(x.shape)
        first, tables = x[..., :turned], (rotary.cos.float(), rotary.sin.float())
        return torch.cat([apply_rotary_pos_emb(first, first, *tables, 2)[0], x[..., turned:]], 3)

    def stock(qkv):
        q, k, v = qkv.tensor_split([-6, -3], dim=2)
        q, *gates = q.unflatten(2, (9, -1)).unbind(3)
        scale = 1 if rotary.query_scale is None else rotary.query_scale[:, :, None, None]
        return turn(q, rotary.q_weight) * scale, turn(k, rotary.k_weight), v, *gates

    dy = [random(2, 21, heads, dim) for heads in (9, 3, 3, 9)][: 3 + rotary.has_gates]
    exact, dx = in_fp32(stock, qkv, *dy)
    for found, wanted in zip(rotary.forward(qkv), exact[:2], strict=True):
        assert_accurate(found, wanted)
    how = quantization(kind, random, qkv.shape[2] * dim)
    gradient = rotary.backward(dy, qkv, Quantization(*how))
    assert_accurate(gradient.value, dx.view(42, -1))
    assert_copy_is_right(*gradient, how)


def test_the_cache_gets_what_the_trainer_computes(rotary, device):
    rotary, qkv = rotary[0], rotary[1][:1]
    dim = padded_dim(qkv.shape[3])
    cache = qkv.new_ones(4, 16, 3, 2 * dim)
    expected = cache.flatten(0, 1).clone()
    slots = torch.randperm(64, device=device)[:21]
    slots[-2:] = -1
    found = rotary.to_cache(qkv, *cache.split(dim, -1), slots)

    q, k = rotary.forward(qkv)
    halves = [F.pad(x, (0, dim - x.shape[3])) for x in (k, qkv[:, :, -3:])]
    expected[slots[:-2]] = torch.cat(halves, -1)[0, :-2]
    assert torch.equal(found, q)
    assert torch.equal(cache.flatten(0, 1), expected)


@pytest.mark.parametrize("kind", ["row", "grouped"])
@pytest.mark.parametrize(
    ("heads", "dim", "is_normed"), [(16, 256, False), (33, 128, True), (3, 40, True)]
)
def test_an_output_gate(random, assert_accurate, heads, dim, is_normed, kind):
    both, dy = random(7, heads, 2, dim), random(7, heads * dim)
    gate = OutputGate(random(dim), EPS, is_silu=True) if is_normed else OutputGate()

    def stock(both):
        x, gates = both.unbind(2)
        if is_normed:
            return (F.rms_norm(x, (dim,), gate.weight.float(), EPS) * F.silu(gates)).flatten(1)
        return (x * gates.sigmoid()).flatten(1)

    y, d_both = in_fp32(stock, both, dy)
    inputs, how = (both[:, :, 0].flatten(1), both[:, :, 1]), quantization(kind, random, heads * dim)
    found, (dx, d_gates) = gate.forward(*inputs, Quantization(*how)), gate.backward(dy, *inputs)
    assert_accurate(found.value, y)
    assert_copy_is_right(*found, how)
    assert_accurate(dx, d_both[:, :, 0].flatten(1))
    assert_accurate(d_gates, d_both[:, :, 1])


stream_sizes = pytest.mark.parametrize(
    ("number", "hidden"), [(4, 2048), (3, 72), (9, 328), (4, 4104)]
)


@quantizations
@stream_sizes
def test_streams_are_normed_and_mixed(random, assert_accurate, number, hidden, kind):
    width = number * hidden
    x, gates, dy, d_total = (random(7, width) for _ in range(4))
    x[:, :hidden] *= 8  # A norm that reached across streams would show.
    streams, d_mixed = Streams(number, random(width), EPS, 1.0), random(7, hidden)
    how = quantization(kind, random, width)

    def norm(x):
        return F.rms_norm(x.view(7, number, -1), (hidden,), eps=EPS).flatten(1) * (
            1 + streams.weight.float()
        )

    def mix(gates, normed):
        return (gates.float().sigmoid() * normed).view(7, number, -1).mean(1)

    normed = streams.norm(x, Quantization(*how))
    (y, _), dx = in_fp32(lambda x: (norm(x), mix(gates, norm(x))), x, dy, d_mixed)
    mixed, exact_d_gates = in_fp32(lambda gates: mix(gates, normed.value), gates, d_mixed)
    d_gates = streams.mix_backward(d_mixed, gates, normed.value, Quantization(*how))
    for found, exact in ((normed, y), (d_gates, exact_d_gates)):
        assert_accurate(found.value, exact)
        assert_copy_is_right(*found.as_results(), how)
    assert_accurate(streams.mix(gates, normed.value), mixed)
    assert_accurate(streams.norm_backward(dy, d_mixed, gates, x, d_total), dx + d_total)


@stream_sizes
def test_an_update_is_injected(random, assert_accurate, number, hidden):
    x, dy = random(2, 7, number * hidden)
    update, logits = random(7, hidden), 4 * random(7, number)
    streams = Streams(number, x[0], EPS, 1.0)

    def stock(both):
        update, logits = both.split([hidden, number], 1)
        return x + (2 * (logits / number).sigmoid()[:, :, None] * update[:, None]).flatten(1)

    y, d_both = in_fp32(stock, torch.cat([update, logits], 1), dy)
    assert_accurate(streams.inject(x, update, logits), y)
    d_update, d_logits = streams.inject_backward(dy, update, logits)
    assert_accurate(d_update, d_both[:, :hidden])
    assert_accurate(d_logits, d_both[:, hidden:])


@pytest.mark.gpu
def test_a_tokens_streams_do_not_depend_on_its_batch():
    x, gates, weights = torch.randn(3, 300, 8192, dtype=torch.bfloat16, device="cuda")
    streams = Streams(4, weights[0], EPS, 1.0)

    def run(x, gates):
        mixed = streams.mix(gates, streams.norm(x, Quantization()).value)
        return streams.inject(x, mixed, gates[:, :4])

    assert torch.equal(run(x, gates)[17:18], run(x[17:18], gates[17:18]))


@pytest.mark.parametrize("kind", ["folded", "grouped"])
@pytest.mark.parametrize(("widths", "rest"), [((2048, 2048, 4096), 4096), ((8, 72, 120), 72)])
def test_a_convolution_sees_its_own_sequence(random, assert_accurate, widths, rest, kind, device):
    channels = sum(widths)
    segments = Segments([2, 9, 1, 5, 6, 3], [None, None, 1, 1, 2, 0], torch.device(device))
    x, weight = random(26, channels + rest), random(channels, 4)
    dy, d_rest = random(26, channels), random(26, rest)

    def stock(x):
        sequences = x[segments.keys_from_tokens.rows, :channels].split(segments.key_counts)
        windows = [F.pad(sequence, (0, 0, 3, 0)).unfold(0, 4, 1) for sequence in sequences]
        own = [each[-count:] for each, count in zip(windows, segments.query_counts, strict=True)]
        return F.silu((torch.cat(own) * weight).sum(-1)), x[:, channels:]

    (y, _), dx = in_fp32(stock, x, dy, d_rest)
    pieces = convolve(x, weight, segments, widths)
    assert all(piece.is_contiguous() for piece in pieces)
    assert_accurate(torch.cat(pieces, dim=1), y)
    how = quantization(kind, random, channels + rest)
    dys = dy.split(widths, dim=1)
    gradient = convolve_backward(dys, d_rest, x, weight, segments, Quantization(*how))
    assert_accurate(gradient.value, dx)
    assert_copy_is_right(*gradient, how)
