"""Sequences of any lengths cost about what they would cost apart, in passes of even size."""

from itertools import accumulate, pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from workloads import WORKLOADS

from fp8lora.rollout import Sampling
from fp8lora.rollout.transformers import TransformersRollout
from fp8lora.runtime.scoring.batch import Sample, TokenBatch
from fp8lora.training.passes import plan_passes, plan_stages

lengths = st.integers(1, 40)


def batches(samples, passes, packed=True):
    lay_out = TokenBatch.packed if packed else TokenBatch.padded
    return [lay_out([samples[i] for i in members], torch.device("cpu")) for members in passes]


def sizes(samples, passes, packed=True):
    return [batch.input_ids.numel() for batch in batches(samples, passes, packed)]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    groups=st.lists(st.tuples(lengths, st.lists(lengths, min_size=1, max_size=6)), max_size=6),
    budget=st.integers(1, 300),
    most=st.integers(1, 12),
    packed=st.booleans(),
)
def test_passes_cover_every_sample_within_their_limits(groups, budget, most, packed):
    samples = [Sample([1] * p, [2] * n, g) for g, (p, ns) in enumerate(groups) for n in ns]
    passes = plan_passes(samples, budget, most, packed=packed)
    assert sorted(index for members in passes for index in members) == list(range(len(samples)))
    for members, tokens in zip(passes, sizes(samples, passes, packed), strict=True):
        assert len(members) <= most and (tokens <= budget or len(members) == 1)


@pytest.mark.parametrize(("workload", "count"), [("equal", 5), ("long-tailed", 9)])
def test_passes_are_few_and_even(workload, count):
    prompt, generations, completions = WORKLOADS[workload]
    samples = [Sample([1] * prompt, [2] * n, i // generations) for i, n in enumerate(completions)]
    tokens = sizes(samples, plan_passes(samples, 8192, 64, packed=True))
    assert len(tokens) == count and min(tokens) > 0.8 * tokens[0] == 0.8 * max(tokens)
    assert sum(tokens) < 1.05 * (8 * prompt + sum(completions))


def test_a_long_prompt_is_not_repeated_to_fill_a_pass():
    samples = [Sample([1] * 3000, [2] * 200, i // 8) for i in range(32)]
    assert sizes(samples, plan_passes(samples, 8192, 64, packed=True)) == [3000 + 8 * 199] * 4


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    groups=st.lists(
        st.tuples(lengths, st.lists(lengths, min_size=1, max_size=6)), min_size=1, max_size=6
    ),
    budget=st.integers(1, 300),
    most=st.integers(1, 12),
)
def test_stages_cover_every_sample_within_their_limits(groups, budget, most):
    samples = [Sample([g] * p, [2] * n, g) for g, (p, ns) in enumerate(groups) for n in ns]
    stages = plan_stages(samples, budget, most, packed=True, longest_prefix=30)
    planned = [index for stage in stages for members in stage.passes for index in members]
    assert sorted(planned) == list(range(len(samples)))
    for prefix, passes, largest in stages:
        assert len(prefix) <= 30
        assert all(samples[i].prompt[: len(prefix)] == prefix for p in passes for i in p)
        tokens = sizes([sample.after(len(prefix)) for sample in samples], passes)
        assert max(tokens) == largest
        assert all(n <= budget or len(p) == 1 for n, p in zip(tokens, passes, strict=True))


@pytest.mark.parametrize(("workload", "prefixes"), [("documents", [8191] * 4), ("reasoning", [0])])
def test_only_a_costly_prompt_is_computed_apart(workload, prefixes):
    prompt, generations, completions = WORKLOADS[workload]
    samples = [Sample([1] * prompt, [2] * n, i // generations) for i, n in enumerate(completions)]
    stages = plan_stages(samples, 8192, 64, packed=True, longest_prefix=2**16)
    assert [len(stage.prefix) for stage in stages] == prefixes


def test_a_prefix_ends_where_the_model_can_go_on():
    samples = [Sample([1] * 8192, [2] * 256, 0)] * 8
    [stage] = plan_stages(samples, 8192, 64, packed=True, longest_prefix=2**16, prefix_unit=16)
    assert (len(stage.prefix), stage.largest_pass) == (8176, 16 + 8 * 255)


few_tokens = st.lists(st.integers(1, 2), min_size=1, max_size=9)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    branches=st.lists(st.tuples(few_tokens, few_tokens, st.integers(0, 1)), min_size=1, max_size=9),
    budget=st.integers(1, 60),
)
def test_each_token_of_a_branch_is_predicted_from_its_own_past(branches, budget):
    samples = [Sample([7] * 4 + prompt, *rest) for prompt, *rest in branches]
    stages = plan_stages(samples, budget, 9, packed=True, longest_prefix=30)
    planned = [index for stage in stages for members in stage.passes for index in members]
    assert sorted(planned) == list(range(len(samples)))
    for prefix, passes, largest in stages:
        rests = [sample.after(len(prefix)) for sample in samples]
        for members, batch in zip(passes, batches(rests, passes), strict=True):
            ids, segments, pasts = batch.input_ids[0].tolist(), batch.segments, []
            assert len(ids) <= largest and (len(ids) <= budget or len(members) == 1)
            ends = [0, *accumulate(segments.query_counts)]
            for (start, end), parent in zip(pairwise(ends), segments.parents, strict=True):
                before = prefix if parent is None else pasts[ends[parent + 1] - 1]
                pasts += [before + ids[start : place + 1] for place in range(start, end)]
            assert [pasts[place] for place in batch.predictors] == [
                samples[i].prompt + samples[i].completion[:n]
                for i in members
                for n in range(len(samples[i].completion))
            ]


def test_branches_compute_their_common_start_once():
    """Four rollouts of six turns, each of which drops the 200 tokens that it thought."""
    samples = []
    for turn, rollout in product(range(6), range(4)):
        samples.append(Sample([1] * 300 + [2 + rollout] * 50 * turn, [10 + len(samples)] * 200, 0))
    assert sizes(samples, plan_passes(samples, 8192, 64, packed=True)) == [
        300 + 4 * (250 + 6 * 199)
    ]


@pytest.mark.parametrize("packed", [True, False])
def test_one_long_row_does_not_pad_the_short_ones(packed):
    samples = [Sample([1], [2] * n) for n in [16, 16, 4096, *[16] * 5]]
    passes = plan_passes(samples, 2**16, 8, packed=packed)
    assert sum(sizes(samples, passes, packed)) == 4096 + 7 * 16
    if packed:
        (batch,) = batches(samples, passes)
        assert sorted(batch.segments.key_counts) == [*[16] * 7, 4096]


def test_one_long_prompt_does_not_pad_the_samplers_short_ones(kit):
    model = kit.policy(kit.base(max_position_embeddings=8192))
    prompts = [[3 + i] * (4096 if i == 2 else 16) for i in range(8)]
    embedded = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: embedded.append(args[0].numel()))
    rollout, greedy = TransformersRollout(model), Sampling(3, temperature=0)
    together = rollout.generate(prompts, 2, greedy, seed=0)
    cost, embedded[:] = sum(embedded), []
    apart = [c for prompt in prompts for c in rollout.generate([prompt], 2, greedy, seed=0)]
    assert [c.token_ids for c in together] == [c.token_ids for c in apart]
    assert cost == sum(embedded)
