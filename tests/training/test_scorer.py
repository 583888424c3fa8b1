"""Packing, prompt sharing and padding give the log-probs and gradients of the plain forward."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from fp8lora.models import FAMILIES
from fp8lora.rollout import Sampling
from fp8lora.rollout.distribution import log_kept_mass
from fp8lora.runtime.scoring.batch import Sample, TokenBatch
from fp8lora.runtime.scoring.scorer import Scorer

LONG, SHORT = [5, 9, 11, 20, 31, 7, 8], [17]
SAMPLES = [
    Sample(LONG, [3, 4, 5, 6, 1], group=0),
    Sample(LONG, [0], group=0),
    Sample(list(LONG), [40, 41, 42], group=0),
    Sample(SHORT, [12, 13], group=1),
    Sample([8, 7], [6, 5]),
    Sample(SHORT, [9, 9, 9, 9, 9, 9, 9, 9, 0], group=1),
    # An agent's branches: from a completion, from that branch, and from within the prompt.
    Sample([*LONG, 40, 41, 30], [31, 32, 33], group=0),
    Sample([*LONG, 40, 41, 30, 31], [22, 23], group=0),
    Sample([*LONG[:3], 50], [51, 52], group=0),
]
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN4 = HYBRID | {"hc_lowrank": 16, "indexer_n_heads": 16, "indexer_kv_heads": 1}
QWEN4 |= {"indexer_head_dim": 32, "indexer_budget": 4, "indexer_compress_ratio": 2}
N_GRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 100, "split_ngram_parts": 4}
SMALL = {
    "gemma4_text": {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": HYBRID,
    "qwen3_moe": EXPERTS,
    "qwen3_next": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen4_exp_text": QWEN4 | EXPERTS,
    "qwen4_moe_text": QWEN4 | EXPERTS | N_GRAMS,
    "qwen4_text": QWEN4,
}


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
    scorer = Scorer(model.get_base_model()).train()
    assert scorer.packs == packs
    with scorer.scoring():
        return with_gradient(model, scorer(SAMPLES, Sampling(9, temperature=0.7)).logprobs)


TEXT_ONLY = [k for k in FAMILIES if k in CONFIG_MAPPING and not CONFIG_MAPPING[k].sub_configs]


@pytest.mark.parametrize("model_type", TEXT_ONLY)
def test_packed_row_matches_each_sequence_alone(kit, model_type):
    model = kit.policy(kit.base(model_type, **SMALL.get(model_type, {})))
    torch.testing.assert_close(scored(model), plain(kit, model), atol=1e-4, rtol=1e-4)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("fp8", [False, "row"])
@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3", "smollm3"])
def test_a_sliding_window_applies_in_a_packed_row(kit, model_type, fp8):
    layers = {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}
    options = {} if model_type == "mistral" else layers
    model = kit.policy(kit.base(model_type, sliding_window=4, **options), fp8=fp8)
    torch.testing.assert_close(scored(model), plain(kit, model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "cohere"])
def test_only_the_loss_masks_tokens_are_scored(kit, model_type):
    model = kit.policy(kit.base(model_type))
    mask = [False, True, True, False, True]
    scorer = Scorer(model.get_base_model())
    with scorer.scoring():
        found = scorer([Sample(LONG, [3, 4, 5, 6, 1], loss_mask=mask)]).logprobs
    torch.testing.assert_close(found, kit.plain_logprobs(model, LONG, [3, 4, 5, 6, 1])[mask])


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
    ("model_type", "overrides"),
    [
        ("llama", {"attention_dropout": 1e-9}),
        ("gemma2", {"final_logit_softcapping": 1.5, "sliding_window": 4}),
        ("granite", {"attention_dropout": 1e-9, "logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64, "dropout": 0.0}),
    ],
)
def test_other_models_fall_back_to_padding(kit, caplog, model_type, overrides):
    model = kit.policy(kit.base(model_type, **overrides))
    torch.testing.assert_close(scored(model, False), plain(kit, model), atol=1e-4, rtol=1e-4)
    assert "padded batches" in caplog.text
    assert "all of a pass's logits" not in caplog.text


def test_logits_that_the_model_edits_are_taken_whole(kit, caplog):
    def forbid_a_token(module, inputs, output):
        output.logits[..., 2] = -30

    model = kit.policy(kit.base("llama"))
    model.get_base_model().register_forward_hook(forbid_a_token)
    found = scored(model)
    assert caplog.text.count("all of a pass's logits") == 1
    logprobs = [
        kit.plain_logprobs(model.get_base_model(), s.prompt, s.completion, 0.7) for s in SAMPLES
    ]
    torch.testing.assert_close(
        found, with_gradient(model, torch.cat(logprobs)), atol=1e-4, rtol=1e-4
    )


def test_a_hook_on_the_head_applies_once(kit, caplog):
    model = kit.policy(kit.base("granite", logits_scaling=3.0))
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: 5 * output)
    torch.testing.assert_close(scored(model), plain(kit, model), atol=1e-4, rtol=1e-4)
    assert "all of a pass's logits" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("granite", {"logits_scaling": 3.0}), ("gemma2", {"final_logit_softcapping": 1.5})],
)
def test_top_p_cuts_the_transformed_logits(kit, model_type, overrides):
    model, sampling = kit.base(model_type, **overrides), Sampling(9, temperature=0.7, top_p=0.6)
    scorer, sample = Scorer(model), SAMPLES[0]
    with scorer.scoring(), torch.no_grad():
        found = scorer([sample], sampling, as_sampled=True)
    ids = torch.tensor([*sample.prompt, *sample.completion])
    logits = model(input_ids=ids[None]).logits[0, len(sample.prompt) - 1 : -1]
    kept = log_kept_mass(logits, ids[len(sample.prompt) :], sampling)
    torch.testing.assert_close(found.logprobs - found.as_sampled, kept, atol=1e-4, rtol=1e-4)


def test_a_row_holds_each_prompt_once_and_no_padding():
    batch = TokenBatch.packed(SAMPLES[:6], torch.device("cpu"))
    assert batch.input_ids.tolist() == [[*LONG, 3, 4, 5, 6, 40, 41, *SHORT, 12, 8, 7, 6, *[9] * 8]]
