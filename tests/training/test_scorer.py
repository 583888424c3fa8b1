"""Packing, prompt sharing and padding give the log-probs and gradients of the plain forward."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.rollout import Sampling
from fp8lora.training.attention import PACKABLE_MODEL_TYPES
from fp8lora.training.passes import Sample, packed_layout, plan_passes
from fp8lora.training.scorer import Scorer

LONG, SHORT = [5, 9, 11, 20, 31, 7, 8], [17]
SAMPLES = [
    Sample(LONG, [3, 4, 5, 6, 1]),
    Sample(LONG, [0]),
    Sample(LONG, [40, 41, 42]),
    Sample(SHORT, [12, 13]),
    Sample(SHORT, [9, 9, 9, 9, 9, 9, 9, 9, 0]),
]


def with_gradient(model, logprobs):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    mix = torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    model.zero_grad()
    (logprobs * mix).sum().backward()
    return logprobs.detach(), torch.cat([weight.grad.flatten() for weight in weights])


def plain(kit, model):
    parts = [kit.plain_logprobs(model, s.prompt, s.completion, 0.7) for s in SAMPLES]
    return with_gradient(model, torch.cat(parts))


def scored(model, packs=True):
    scorer = Scorer(model.get_base_model(), longest=12).train()
    assert scorer.packs == packs
    with scorer.scoring():
        return with_gradient(model, scorer(SAMPLES, Sampling(9, temperature=0.7)).logprobs)


@pytest.mark.parametrize("model_type", PACKABLE_MODEL_TYPES)
def test_packed_row_matches_each_sequence_alone(kit, model_type):
    model = kit.policy(kit.base(model_type))
    torch.testing.assert_close(scored(model), plain(kit, model), atol=1e-4, rtol=1e-4)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fp8", [False, "row", "block"])
def test_packing_survives_gradient_checkpointing(kit, fp8, reentrant):
    model = kit.policy(kit.base("qwen3"), fp8=fp8)
    expected = plain(kit, model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(scored(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, "row", "block"])
def test_packing_on_the_gpu_is_as_close_to_fp32_as_the_plain_forward(kit, fp8):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    sizes["initializer_range"] = 0.04
    model = kit.policy(kit.base("qwen3", **sizes), fp8=fp8, device="cuda")
    exact = kit.policy(kit.base("qwen3", **sizes).bfloat16(), fp8=fp8)
    exact.load_state_dict(kit.trainable(model), strict=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for ours, theirs, truth in zip(
        scored(model), plain(kit, model), plain(kit, exact), strict=True
    ):
        assert (ours.cpu() - truth).norm() <= 2 * (theirs.cpu() - truth).norm()


@pytest.mark.parametrize(
    ("model_type", "overrides", "plain_head"),
    [
        ("mistral", {"sliding_window": 4}, True),
        ("gemma2", {"final_logit_softcapping": 1.5, "sliding_window": 4}, False),
        ("granite", {"logits_scaling": 4.0}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, True),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64, "dropout": 0.0}, False),
    ],
)
def test_other_models_fall_back_to_padding(kit, caplog, model_type, overrides, plain_head):
    model = kit.policy(kit.base(model_type, **overrides))
    torch.testing.assert_close(scored(model, False), plain(kit, model), atol=1e-4, rtol=1e-4)
    assert Scorer(model.get_base_model(), 12).has_plain_head == plain_head
    assert "padded batches" in caplog.text


def test_a_row_holds_each_prompt_once_and_no_padding():
    layout = packed_layout(SAMPLES, torch.device("cpu"))
    assert layout.input_ids.tolist() == [[*LONG, 3, 4, 5, 6, 40, 41, *SHORT, 12, *[9] * 8]]


lengths = st.integers(1, 40)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    groups=st.lists(st.tuples(lengths, st.lists(lengths, min_size=1, max_size=6)), max_size=6),
    budget=st.integers(1, 300),
    most=st.integers(1, 12),
    packed=st.booleans(),
)
def test_passes_cover_every_sample_within_their_limits(groups, budget, most, packed):
    prompts = [[1] * length for length, _ in groups]
    samples = [Sample(p, [2] * n) for p, (_, ns) in zip(prompts, groups, strict=True) for n in ns]
    passes = plan_passes(samples, budget, most, packed=packed)
    assert sorted(index for members in passes for index in members) == list(range(len(samples)))
    for members in passes:
        chosen = [samples[index] for index in members]
        row = packed_layout(chosen, torch.device("cpu")).input_ids.numel()
        tokens = row if packed else len(chosen) * max(sample.inputs for sample in chosen)
        assert len(chosen) <= most and (tokens <= budget or len(chosen) == 1)
