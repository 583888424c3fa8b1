"""Attention over segments, against a dense mask over the whole row."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.ops.attention.causal import attention
from fp8lora.ops.attention.segments import Segments

ROWS = {
    "ragged": ([130, 1, 63, 200, 65, 5], [None, 0, 0, None, 3, 4]),
    "a few tokens": ([11], [None]),
    "whole tiles": ([256, 128, 384], [None] * 3),
    "long prompt": ([700, 3, 150], [None, 0, 0]),
}


def dense_mask(lengths, parents, window):
    paths, sees = [], torch.zeros(sum(lengths), sum(lengths), dtype=torch.bool)
    for own, parent in zip(torch.arange(sum(lengths)).split(lengths), parents, strict=True):
        path = [] if parent is None else list(paths[parent])
        for token in own.tolist():
            path.append(token)
            sees[token, path[-(window or len(path)) :]] = True
        paths.append(path)
    return sees


def dense(q, k, v, sees, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), v)


def with_gradients(attend, qkv, heads, d_out):
    """Q, K and V are views of one matrix, as in a layer."""
    inputs = qkv.detach().requires_grad_().split(heads, 1)
    out = attend(*inputs)
    return out, *torch.autograd.grad(out, inputs, d_out.to(out.dtype))


@pytest.fixture
def check(device, random, assert_accurate):
    def check(lengths, parents, heads, dim, window=None, dtype=torch.bfloat16):
        segments, scale = Segments(lengths, parents, torch.device(device)), 1.3 * dim**-0.5
        sees = dense_mask(lengths, parents, window).to(device)
        qkv, d_out = (random(sum(lengths), n, dim, dtype=dtype) for n in (sum(heads), heads[0]))
        found = with_gradients(lambda *x: attention(*x, segments, scale, window), qkv, heads, d_out)
        exact, pytorch = (
            with_gradients(lambda *x: dense(*x, sees, scale), inputs, heads, d_out)
            for inputs in (qkv.float(), qkv)
        )
        for results in zip(found, exact, pytorch, strict=True):
            assert_accurate(*results)

    return check


@pytest.mark.parametrize("window", [None, 8, 100])
@pytest.mark.parametrize(("heads", "dim"), [((4, 2, 2), 128), ((3, 1, 1), 64)])
@pytest.mark.parametrize("row", ROWS)
def test_matches_a_dense_mask(check, row, heads, dim, window):
    check(*ROWS[row], heads, dim, window)


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [*((dim, torch.bfloat16) for dim in (32, 96, 160, 256, 320, 512)), (64, torch.float16)],
)
@pytest.mark.parametrize("window", [None, 8])
def test_other_head_sizes_and_dtypes(check, dim, dtype, window):
    check(*ROWS["long prompt"], (2, 2, 2), dim, window, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_more_tiles_than_multiprocessors(check, dim, window):
    check([900, 1100, 30, 517, 1000], [None, 0, 0, 0, None], (16, 8, 8), dim, window)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_a_shared_prompt_gives_the_bits_of_a_copy(random, dim, window):
    q, k, v = (random(1900, heads, dim) for heads in (4, 2, 2))
    shared = Segments([700, 300, 900], [None, 0, 0], q.device)
    own = torch.cat([torch.arange(700), torch.arange(1000, 1900)])
    alone = attention(q[own], k[own], v[own], Segments.rows(1, 1600, q.device), 0.1, window)
    assert torch.equal(attention(q, k, v, shared, 0.1, window)[own], alone)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_backward_repeats_its_bits(random):
    segments = Segments([256] + [511] * 8, [None] + [0] * 8, torch.device("cuda"))
    inputs = random(4344, 48, 128), (32, 8, 8), random(4344, 32, 128)
    runs = [with_gradients(lambda *x: attention(*x, segments, 0.1), *inputs) for _ in range(4)]
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("dim", [64, 96, 256])
def test_shared_keys_take_our_kernel_at_every_head_size(random, dim):
    segments = Segments(*ROWS["long prompt"], torch.device("cuda"))
    inputs = random(853, 4, dim), (2, 1, 1), random(853, 2, dim)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with_gradients(lambda *x: attention(*x, segments, 0.1), *inputs)
    # Keys and values: gathered for the backward alone, and their gradients added up.
    assert [event.name for event in profile.events()].count("_fp8lora::sum_rows") == 4


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 9)), min_size=1, max_size=6))
def test_the_kernels_tables_cover_every_row_once(drawn):
    lengths = [length for length, _ in drawn]
    parents = [parent if parent < i else None for i, (_, parent) in enumerate(drawn)]
    segments = Segments(lengths, parents, torch.device("cpu"))
    for tiles, count in (
        (segments.query_tiles, lengths),
        (segments.key_tiles, segments.key_counts),
    ):
        rows = [row for first, end, *_ in tiles.tolist() for row in range(first, end)[:128]]
        assert sorted(rows) == list(range(sum(count)))
    copies, offsets = segments.tokens_from_keys
    owners = torch.arange(sum(lengths)).repeat_interleave(offsets.diff())
    assert torch.equal(segments.keys_from_tokens.rows[copies].long(), owners)


@pytest.mark.parametrize(("lengths", "parents"), [([3, 0], [None, 0]), ([3, 2], [1, None])])
def test_impossible_segments_are_refused(lengths, parents):
    with pytest.raises(ValueError, match="segment"):
        Segments(lengths, parents, torch.device("cpu"))
