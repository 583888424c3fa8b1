"""Our own model class: on Hopper its logits are the trainer's, bit for bit."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.grpo.gap import PolicyMismatchError
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.rollout import Sampling
from fp8lora.runtime import model as sampler_side
from fp8lora.runtime.scoring import head
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer

# Family, scaling, activations, head size, rank.
MODELS = [
    ("qwen3", "row", "fp8", 128, 32),
    ("llama", "block", "fp8", 64, 5),
    ("qwen2", "tensor", "fp8", 64, 136),
    ("mistral", "row", "bf16", 256, 8),
    ("qwen3_moe", "block", "fp8", 128, 8),
    ("qwen3", "block", "bf16", 128, 16),
]


TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "patch_size": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
GROWING = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
GRANITE = {"residual_multiplier": 0.22}
WINDOW = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 3.0}
# The other families, each with what sets it apart.
FAMILIES = {
    "gemma": {"head_dim": 256},
    "gemma3_text": WINDOW | {"head_dim": 256},
    "gemma4_text": WINDOW | GEMMA4 | {"vocab_size_per_layer_input": 300},
    "gemma4_unified_text": WINDOW
    | GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granite": GRANITE | {"logits_scaling": 3.0, "embedding_multiplier": 12.0, "vocab_size": 49155},
    "granitemoe": GRANITE | {"num_local_experts": 12, "num_experts_per_tok": 3, "vocab_size": 1003},
    "ministral3": {"rope_parameters": ROPE | GROWING | {"llama_4_scaling_beta": 0.5}},
    "mistral": {"sliding_window": 37},
    "olmo2": {"head_dim": 128},
    "olmo3": WINDOW,
    "phi3": {"head_dim": 96, "partial_rotary_factor": 0.5, "sliding_window": 37},
    "qwen2_5_vl": {
        "rope_parameters": ROPE | {"mrope_section": [8, 12, 12]},
        "vision_config": TOWER,
    },
    "qwen3_vl": {"rope_parameters": ROPE | {"mrope_section": [12, 10, 10]}, "vision_config": TOWER},
    "qwen3_5_text": {"layer_types": ["full_attention"] * 2, "head_dim": 256},  # output gates
    "smollm3": {"no_rope_layers": [0, 1], "head_dim": 160},
}


@contextmanager
def recorded_logits(module):
    """Every row of logits that `module` computes, as bytes."""
    rows, logits_of = set(), head.logits_of

    def record(hidden, weight):
        logits = logits_of(hidden, weight)
        rows.update(row.tobytes() for row in logits.view(torch.int16).cpu().numpy())
        return logits

    with mock.patch.object(module, "logits_of", record):
        yield rows


def build(lab, family, scaling, activations, head_dim, rank):
    sizes = {"hidden_size": 384, "intermediate_size": 1280, "num_hidden_layers": 3}
    sizes["num_key_value_heads"] = 1 if scaling == "block" else 2
    if family == "qwen3_moe":
        sizes |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    base = lab.base(family, head_dim=head_dim, sliding_window=None, **sizes)
    model = lab.policy(fp8lora.quantize_model(base, scaling, activations=activations), r=rank)
    lab.update(model, seed=0)
    return model


@pytest.fixture(scope="module", params=MODELS, ids=lambda case: "-".join(map(str, case)))
def started(lab, request):
    """Its steps are too short for a whole prompt, and its cache too small for a whole batch."""
    if lab.device == "cpu" and request.param != MODELS[-1]:
        pytest.skip("nothing is exact on a CPU, so one model tries the class")
    model = build(lab, *request.param)
    tight = {"block_size": 16, "num_gpu_blocks_override": 40, "max_num_batched_tokens": 100}
    rollout = lab.start(model, **({} if lab.device == "cpu" else tight))
    yield model, rollout
    rollout.close()


@pytest.fixture
def exact(lab, started):
    if lab.device != "cuda":
        pytest.skip("needs a Hopper GPU")
    started[1].publish()
    return started


def scores(model, prompts, completions, sampling, *, shared=True):
    copies = len(completions) // len(prompts)
    samples = [
        Sample(prompts[i // copies], completion.token_ids, i // copies if shared else None)
        for i, completion in enumerate(completions)
    ]
    scorer = Scorer(model.get_base_model())
    with scorer.scoring():
        return scorer(samples, sampling, as_sampled=True).as_sampled.cpu()


def test_it_shares_the_weights_and_follows_updates(lab, started):
    model, rollout = started
    assert rollout.llm.apply_model(lambda m: type(m).__name__) == ["PlannedModel"]
    assert rollout.exact == fp8lora.explain(model).exact == (lab.device == "cuda")
    lab.assert_shares_weights(model, rollout)
    lab.assert_follows_updates(model, rollout, noise=0.25)


@pytest.mark.gpu
def test_the_logits_are_the_trainers(lab, exact):
    model, rollout = exact
    prompts, sampling = [lab.prompt(length) for length in (1, 17, 130, 170)], Sampling(140)
    scheduler = rollout.llm.llm_engine.engine_core.engine_core.scheduler
    preempt = mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request)
    with recorded_logits(sampler_side) as sampled, preempt as preemptions:
        completions = rollout.generate(prompts, 3, sampling, seed=0)
    assert preemptions.called
    for shared, recomputes in ((True, False), (False, True)):
        model.train().gradient_checkpointing_enable() if recomputes else model.eval()
        with recorded_logits(head) as trained:
            scores(model, prompts, completions, sampling, shared=shared)
        assert len(trained) > 1000
        assert len(trained - sampled) == 0
    model.gradient_checkpointing_disable()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"top_k": 20, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.1},
    ],
    ids=str,
)
def test_the_gap_is_nil_with_any_settings(lab, exact, settings):
    model, rollout = exact
    prompts, sampling = [lab.prompt(9), lab.prompt(40)], Sampling(24, **settings)
    completions = rollout.generate(prompts, 4, sampling, seed=1)
    sampled = torch.tensor([completion.logprobs for completion in completions]).flatten()
    gaps = scores(model, prompts, completions, sampling) - sampled
    assert gaps.abs().max() < 1e-5


def test_log_probs_are_those_after_the_cut(lab, started):
    model, rollout = started
    rollout.publish()
    prompts, sampling = [lab.prompt(9), lab.prompt(40)], Sampling(24, 0.6, top_k=20, top_p=0.8)
    completions = rollout.generate(prompts, 4, sampling, seed=1)
    sampled = torch.tensor([completion.logprobs for completion in completions]).flatten()
    cut, whole = (scores(model, prompts, completions, s) for s in (sampling, Sampling(24, 0.6)))
    assert (cut - sampled).abs().median() < (whole - sampled).abs().median() / 4


@pytest.mark.gpu
def test_completions_do_not_depend_on_the_batch(lab, exact):
    rollout, sampling = exact[1], Sampling(40, top_p=0.95)
    prompts = [lab.prompt(length) for length in (33, 5, 150)]
    together = rollout.generate(prompts, 3, sampling, seed=7)
    alone = [c for prompt in prompts for c in rollout.generate([prompt], 3, sampling, seed=7)]
    assert together == alone


@pytest.mark.gpu
def test_requests_with_different_settings_decode_together(lab, exact):
    def sample(*requests):
        finished = {}
        with exact[1].stream() as stream:
            for sampling in requests:
                stream.add(sampling, lab.prompt(3), sampling, seed=5)
            while len(stream):
                finished |= stream.step()
        return finished

    requests = Sampling(9, top_k=3), Sampling(9), Sampling(9, temperature=0)
    assert sample(*requests) == {request: sample(request)[request] for request in requests}


@pytest.mark.gpu
def test_a_short_prompt_joins_a_step_in_a_cuda_graph(lab, exact):
    (model, rollout), sampling, finished = exact, Sampling(20), {}
    prompts = [lab.prompt(length) for length in (5, 70, 2, 33)]
    launched = mock.patch.object(sampler_side.Model, "hidden_states", side_effect=AssertionError)
    with launched, rollout.stream() as stream:
        for key, prompt in enumerate(prompts):
            stream.add(key, prompt, sampling, seed=key)
            for _ in range(5):
                finished |= stream.step()
        while len(stream):
            finished |= stream.step()
    completions = [finished[key] for key in range(len(prompts))]
    sampled = torch.tensor([completion.logprobs for completion in completions]).flatten()
    assert (scores(model, prompts, completions, sampling) - sampled).abs().max() < 1e-5


def test_vllms_own_interface_still_serves_what_only_it_has(lab, started):
    from vllm import SamplingParams

    prompt, settings = {"prompt_token_ids": lab.prompt(3)}, {"detokenize": False, "max_tokens": 4}
    wanted = SamplingParams(allowed_token_ids=[7], logprobs=2, **settings)
    [result] = started[1].llm.generate(prompt, wanted, use_tqdm=False)
    assert list(result.outputs[0].token_ids) == [7] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [{}, {"max_logprob_gap": 0.5}], ids=["default", "set"])
def test_a_sampler_that_is_one_update_behind_stops_the_run(lab, exact, tmp_path, limit):
    model, rollout = exact
    sizes = {"num_generations": 4, "max_completion_length": 16, "learning_rate": 1e-5}
    config = GRPOConfig(output_dir=tmp_path, max_steps=3, **sizes, **limit)
    rows = [{"prompt": lab.prompt(n)} for n in range(3, 11)]

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    trainer = GRPOTrainer(model, reward, config, rows, rollout=rollout)

    def gap_without_publishing():
        trainer.score(batch := trainer.generate())
        return trainer.update(batch)["logprob_gap"]

    assert gap_without_publishing() < 1e-5
    if limit:
        assert 1e-5 < gap_without_publishing() < 0.5
    else:
        with pytest.raises(PolicyMismatchError, match="an exact sampler leaves no gap"):
            gap_without_publishing()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_another_familys_logits_are_the_trainers(lab, family):
    base = lab.base(family, pad_token_id=0, **FAMILIES[family])
    model = lab.policy(fp8lora.quantize_model(base))
    lab.update(model, seed=0)
    rollout = lab.start(model, max_num_batched_tokens=100)
    assert rollout.exact and fp8lora.explain(model).exact
    prompts, sampling = [lab.prompt(n) for n in (1, 17, 170)], Sampling(60, 0.7, top_p=0.9)
    with recorded_logits(sampler_side) as sampled:
        completions = rollout.generate(prompts, 2, sampling, seed=0)
    rollout.close()
    with recorded_logits(head) as trained:
        found = scores(model, prompts, completions, sampling)
    assert len(trained) > 100 and len(trained - sampled) == 0
    assert (found - torch.tensor([c.logprobs for c in completions]).flatten()).abs().max() < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "window"), [(64, 700), (128, 300), (256, 1024), (512, 700)])
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_long_shared_prompts_and_windows_keep_the_trainers_logits(lab, head_dim, window, fp8):
    """Prompts end on both sides of a span's end, come in chunks, and outgrow the cache."""
    sizes = {"head_dim": head_dim, "sliding_window": window, "max_position_embeddings": 2048}
    model = lab.policy(fp8lora.quantize_model(lab.base("gemma3_text", **WINDOW | sizes)))
    if fp8:
        round_keys_and_values(model)
    lab.update(model, seed=0)
    tight = {"block_size": 16, "num_gpu_blocks_override": 270, "max_num_batched_tokens": 300}
    rollout = lab.start(model, max_model_len=1800, **tight)
    prompts, sampling = [lab.prompt(length) for length in (1500, 500, 1030)], Sampling(280)
    scheduler = rollout.llm.llm_engine.engine_core.engine_core.scheduler
    preempt = mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request)
    with recorded_logits(sampler_side) as sampled, preempt as preemptions:
        completions = rollout.generate(prompts, 4, sampling, seed=0)
    rollout.close()
    with recorded_logits(head) as trained:
        scores(model, prompts, completions, sampling)
    assert rollout.exact and preemptions.called
    assert len(trained) > 3000 and len(trained - sampled) == 0
