"""The delta rule in chunks, against its definition token by token; and its pages against it."""

import random
from itertools import accumulate
from operator import add

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.ops.attention.prefix import Prefix
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta import convolution, paged, rule
from fp8lora.ops.delta.reference import Inputs

DIM = rule.KERNEL_DIM
FORESTS = {
    "one token": ([1], [None]),
    "whole chunks": ([32, 16], [None, None]),
    "several rounds": ([211], [None]),
    "a group": ([37, 1, 11, 40, 5], [None, 0, 0, 0, None]),
    "forks on a boundary": ([16, 16, 3, 20], [None, 0, 0, 1]),
    "a chunk of four segments": ([18, 2, 1, 30, 4, 9], [None, 0, 1, 2, 1, 4]),
    "a parent with no state yet": ([3, 20, 2], [None, 0, 0]),
}


def inputs(tokens, device, dtype=torch.bfloat16, key_heads=2, heads=4, dim=DIM, alike=0.0):
    """The heads forget at rates from hardly to at once. `alike` makes the keys point one way."""
    q, k = torch.randn(2, tokens, key_heads, dim) * (torch.randn(2, tokens, key_heads, 1).exp())
    k = k + alike * torch.randn(key_heads, dim)
    logits = (2 * torch.randn(tokens, 2 * heads)).to(device, dtype).chunk(2, dim=1)
    rates = torch.linspace(-6, 3, heads), torch.randn(heads)
    x = Inputs(q, k, torch.randn(tokens, heads, dim), *logits, *rates)
    return Inputs._make(each.to(device, dtype) for each in x)


def by_definition(x, segments):
    heads, dim = x.v.shape[1:]
    q, k = (each.repeat_interleave(heads // each.shape[1], 1) for each in (x.q, x.k))
    q, k = (each * (each.square().sum(2, True) + 1e-6).rsqrt() for each in (q, k))
    decays, strengths = x.log_decay().exp().to(q.dtype), x.strength.sigmoid()
    tokens = zip(q / q.shape[2] ** 0.5, k, x.v, decays, strengths, strict=True)
    ends, outputs = {None: q.new_zeros(heads, q.shape[2], dim)}, []
    for index, parent in enumerate(segments.parents):
        state = ends[parent]
        for _ in range(segments.query_counts[index]):
            query, key, value, decay, strength = next(tokens)
            state = state * decay[:, None, None]
            error = strength[:, None, None] * (value[:, None] - key[:, None] @ state)
            state = state + key[..., None] * error
            outputs.append((query[:, None] @ state).flatten())
        ends[index] = state
    return torch.stack(outputs)


def with_gradients(function, x, segments, d_out, dtype):
    x = Inputs._make(each.to(dtype).detach().requires_grad_() for each in x)
    out = function(x, segments)
    return out, *torch.autograd.grad(out, x, d_out.to(dtype))


@st.composite
def forests(draw):
    lengths = draw(st.lists(st.integers(1, 4) | st.integers(5, 40), min_size=1, max_size=6))
    return lengths, [draw(st.sampled_from([None, *range(i)])) for i in range(len(lengths))]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(forest=forests())
def test_the_reference_is_the_definition(forest):
    torch.manual_seed(0)
    segments, tokens = Segments(*forest, torch.device("cpu")), sum(forest[0])
    x, d_out = inputs(tokens, "cpu", torch.float64, dim=6), torch.randn(tokens, 4 * 6)
    found, wanted = (
        with_gradients(function, x, segments, d_out, torch.float64)
        for function in (rule.mix, by_definition)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("forest", "shape"),
    [(name, {}) for name in list(FORESTS)[1:]]
    + [("a group", {"alike": 8.0}), ("a group", {"key_heads": 1, "heads": 3})],
)
def test_both_directions_are_as_accurate_as_pytorch(device, assert_accurate, forest, shape):
    segments, tokens = Segments(*FORESTS[forest], torch.device(device)), sum(FORESTS[forest][0])
    x = inputs(tokens, device, **shape)
    d_out = torch.randn_like(x.v).flatten(1)
    found = with_gradients(rule.mix, x, segments, d_out, torch.bfloat16)
    others = (
        with_gradients(by_definition, x, segments, d_out, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    for ours, exact, pytorch in zip(found[:6], *others, strict=False):
        assert_accurate(ours, exact, pytorch)
    again = with_gradients(rule.mix, x, segments, d_out, torch.bfloat16)
    assert all(map(torch.equal, found, again))


@pytest.mark.parametrize("forest", FORESTS)
@pytest.mark.parametrize("keeps_states", [False, True])
def test_the_two_directions_by_hand_give_autograds_bits(device, forest, keeps_states):
    segments, tokens = Segments(*FORESTS[forest], torch.device(device)), sum(FORESTS[forest][0])
    x = inputs(tokens, device)
    d_out = torch.randn_like(x.v).flatten(1)
    out, states = rule.forward(x, segments, keeps_states)
    assert (states is not None) == (keeps_states and device == "cuda")
    found = out, *rule.backward(x, segments, states, d_out)
    wanted = with_gradients(rule.mix, x, segments, d_out, torch.bfloat16)
    for ours, autograds in zip(found, wanted[:6], strict=True):
        assert torch.equal(ours.sum(1) if ours.dim() == 3 else ours, autograds.flatten(1))


@pytest.mark.parametrize("forest", FORESTS)
def test_a_token_has_the_bits_of_its_sequence_alone(device, forest):
    segments = Segments(*FORESTS[forest], torch.device(device))
    x = inputs(sum(segments.query_counts), device)
    whole = rule.mix(x, segments)
    for tokens in segments.sequences:
        alone = rule.mix(x.of_tokens(tokens), Segments([len(tokens)], [None], segments.device))
        assert torch.equal(alone, whole[tokens])


@pytest.mark.parametrize("forest", FORESTS)
def test_a_prefix_changes_no_bit_of_the_output(device, assert_accurate, forest):
    prefix, device = Prefix(48), torch.device(device)
    later = Segments(*FORESTS[forest], device, after=prefix)
    x, whole = inputs(48 + sum(later.query_counts), device), later.behind(48)
    d_out = torch.randn_like(x.v).flatten(1)
    wanted = [
        with_gradients(by_definition, x, whole, d_out, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    x = Inputs._make(each.detach().requires_grad_() for each in x)
    first = rule.mix(x.of_tokens(slice(48)), Segments([48], [None], device, makes=prefix))
    rest = rule.mix(x.of_tokens(slice(48, None)), later)
    assert torch.equal(torch.cat([first, rest]), rule.mix(x, whole))
    rest.backward(d_out[48:])
    first.backward(d_out[:48])
    for index, ours in enumerate(x[:5], start=1):
        assert_accurate(ours.grad, *(each[index] for each in wanted))


def test_a_nan_stays_in_the_state(device):
    x = inputs(40, device)
    x.v[3, 0, 0] = torch.nan
    assert rule.mix(x, Segments([40], [None], torch.device(device)))[-1, 0].isnan()


@pytest.mark.parametrize("drafts", [0, 4])
@pytest.mark.parametrize("sizes", [[1], [1, 2, 5], [1, 15, 16, 17, 120]], ids=str)
def test_steps_over_pages_have_the_trainers_bits(device, sizes, drafts, heads=2):
    """After its rows, a step may have drafts that turn out wrong: other tokens."""
    lengths, widths, draw = [51, 3 * max(sizes), 19], [DIM, DIM, heads * DIM], random.Random(0)
    segments = Segments(lengths, [None] * 3, torch.device(device))
    gates = inputs(sum(lengths), device, key_heads=1, heads=heads)
    projected = torch.randn(sum(lengths), sum(widths) + 64).to(gates.v)
    taps = torch.randn(sum(widths), 4).to(gates.v)

    def with_heads(qkv, tokens):
        heads = (each.unflatten(1, (-1, DIM)) for each in qkv)
        return Inputs(*heads, *gates.of_tokens(tokens)[3:])

    qkv = convolution.convolve(projected, taps, segments, widths)
    wanted = rule.mix(with_heads(qkv, slice(None)), segments)

    # As in vLLM, a page has its tensors side by side, and holds anything when it is handed out.
    empty = paged.PageLayout.of(heads, DIM, DIM, taps, drafts).unused(device)[:3]
    nbytes = [each.nbytes for each in empty] + [16]
    cells = torch.full((6, sum(nbytes)), 255, dtype=torch.uint8, device=device)
    parts = cells.split(nbytes, dim=1)
    views = [a.view(b.dtype).unflatten(1, b.shape[1:]) for a, b in zip(parts, empty, strict=False)]
    pages, done = [4, 1, 2, 0], [0] * 3
    while done != lengths:
        rows = [min(draw.choice(sizes), n - at) for n, at in zip(lengths, done, strict=True)]
        wrong = [draw.randint(0, drafts) if n else 0 for n in rows]
        tokens, is_right = [], []
        for index, (at, right, others) in enumerate(zip(done, rows, wrong, strict=True)):
            first = sum(lengths[:index]) + at
            tokens += [*range(first, first + right), *range(others)]
            is_right += [True] * right + [False] * others
        counts = list(map(add, rows, wrong))
        ends, done = list(map(add, done, counts)), list(map(add, done, rows))
        tables = pages, [0, *accumulate([*counts, 1])], [*ends, 0]  # The last is padding.
        step = rule.Step.of(*(torch.tensor(t, device=device).int() for t in tables), max(counts))
        past = paged.Pages(*views, step)
        qkv = paged.convolve(projected[[*tokens, 0]], taps, past, widths)
        found = paged.mix(with_heads(qkv, [*tokens, 0]), past)
        assert torch.equal(found[:-1][is_right], wanted[tokens][is_right]) and not found[-1].any()
        moved = 9 - pages[0]  # as a fork's is
        cells[moved], cells[pages[0]], pages[0] = cells[pages[0]], 255, moved
    assert (cells[[0, 3]] == 255).all() and (parts[-1] == 255).all()


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 4])
@pytest.mark.parametrize("heads", [96, 256, 360])
def test_a_large_step_has_those_bits_too(heads, drafts):
    """Its thread blocks take several heads each."""
    test_steps_over_pages_have_the_trainers_bits("cuda", [1, 1, 2, 5], drafts, heads)
