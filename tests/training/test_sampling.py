"""The transformers rollout, and how the trainer holds any sampler to its own policy."""

import copy
import importlib.util

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fp8lora.grpo import GRPOConfig, PolicyMismatchError
from fp8lora.grpo.sampler import start_rollout
from fp8lora.rollout import Sampling
from fp8lora.rollout.distribution import kept_logits, log_kept_mass
from fp8lora.rollout.stops import StopStrings
from fp8lora.rollout.transformers import TransformersRollout

PROMPTS = [[5, 6, 7, 8, 9, 10], [11, 12], [20, 21, 22]]


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 3}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
@pytest.mark.parametrize("prompts", [PROMPTS, [[4], [5, 6]]])
def test_logprobs_are_the_policys_whatever_the_checkpoint_prefers(
    kit, model_type, overrides, prompts
):
    model = kit.policy(kit.base(model_type, **overrides))
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=3.0, min_length=30)
    rollout = TransformersRollout(model, max_num_seqs=6)
    completions = rollout.generate(prompts, 3, Sampling(8, temperature=0.7), seed=0)
    assert len(completions) == 3 * len(prompts)
    for index, completion in enumerate(completions):
        expected = kit.plain_logprobs(model, prompts[index // 3], completion.token_ids, 0.7)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert model.generation_config.top_k == 2


def test_the_coldest_temperature_is_greedy_and_a_colder_one_is_refused(kit):
    rollout = TransformersRollout(kit.policy())
    cold, greedy = (rollout.generate(PROMPTS, 1, Sampling(4, t), seed=0) for t in (1e-35, 0))
    assert [each.token_ids for each in cold] == [each.token_ids for each in greedy]
    with pytest.raises(ValueError, match="1e-50 overflows"):
        Sampling(4, temperature=1e-50)


def test_a_group_runs_its_prompt_once(kit):
    model, shapes = kit.policy(), []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    TransformersRollout(model).generate(PROMPTS, 4, Sampling(2), seed=0)
    assert shapes == [(3, 5), (12, 1), (12, 1)]


def test_tokens_are_drawn_with_their_probabilities(kit):
    model, sampling = kit.policy(), Sampling(1, temperature=0.6, top_p=0.7)
    completions = TransformersRollout(model).generate([[5, 6]], 4000, sampling, seed=0)
    counts = torch.tensor([c.token_ids[0] for c in completions]).bincount(minlength=64)
    expected = kept_logits(model(torch.tensor([[5, 6]])).logits[:, -1], sampling).softmax(-1)[0]
    assert ((counts / 4000 - expected).abs() <= 4 * (expected / 4000).sqrt()).all()


def test_the_seed_is_all_the_randomness(kit):
    rollout, sampling = TransformersRollout(kit.policy()), Sampling(5)
    state = torch.get_rng_state()
    first, again, other = (rollout.generate(PROMPTS, 2, sampling, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_a_completion_ends_at_the_first_of_two_end_tokens_and_includes_it(kit, tmp_path):
    trainer = kit.grpo(tmp_path, max_completion_length=30, per_device_train_batch_size=48)
    assert trainer.processing_class.pad_token_id == 0
    batch = trainer.generate()
    for completion in batch.completions:
        assert not {0, 1} & set(completion.token_ids[:-1])
        assert completion.truncated == (completion.token_ids[-1] > 1)
        assert not completion.truncated or len(completion.token_ids) == 30
    assert {c.token_ids[-1] for c in batch.completions if not c.truncated} == {0, 1}
    trainer.score(batch)
    assert batch.total_tokens == sum(len(c.token_ids) for c in batch.completions)


def test_truncation_is_transformers():
    logits = torch.randn(50, 200) * 3
    expected = TopPLogitsWarper(0.9)(None, TopKLogitsWarper(20)(None, logits / 0.7))
    torch.testing.assert_close(kept_logits(logits, Sampling(1, 0.7, 0.9, 20)), expected)


def test_a_token_just_outside_the_nucleus_has_a_finite_logprob():
    logits = torch.tensor([[0.6, 0.31, 0.06, 0.03]]).log()
    mass = log_kept_mass(logits, torch.tensor([2]), Sampling(1, top_p=0.9))
    assert mass.exp().item() == pytest.approx(0.97)


@pytest.mark.parametrize(
    "truncation", [{"top_p": 0.9}, {"top_k": 5}, {"min_p": 0.3}, {"top_p": 0.6, "top_k": 9}]
)
def test_the_gap_is_measured_on_the_distribution_sampled_from(kit, tmp_path, truncation):
    history = kit.grpo(tmp_path, temperature=0.7, **truncation).train()
    assert max(metrics["logprob_gap"] for metrics in history) < 1e-4


@pytest.mark.parametrize("equal_rewards", [False, True])
def test_a_sampler_with_other_weights_stops_the_run_before_the_step(kit, tmp_path, equal_rewards):
    reward = (lambda completions: [0] * len(completions)) if equal_rewards else kit.mean_token
    trainer = kit.grpo(tmp_path, reward=reward, temperature=0.5)
    trainer._actor._rollout = TransformersRollout(kit.base("qwen3", initializer_range=0.3))
    before = kit.trainable(trainer.model)
    with pytest.raises(PolicyMismatchError, match="disagree before any update"):
        trainer.train()
    torch.testing.assert_close(kit.trainable(trainer.model), before, atol=0, rtol=0)


def test_a_sampler_that_misses_updates_is_diagnosed(kit, tmp_path):
    trainer = kit.grpo(tmp_path, learning_rate=0.1, max_steps=20, temperature=0.5)
    trainer._actor._rollout = TransformersRollout(copy.deepcopy(trainer.model))
    with pytest.raises(PolicyMismatchError, match="missed an update"):
        trainer.train()


def test_each_generation_follows_a_publish_and_is_released(kit, tmp_path):
    trainer = kit.grpo(tmp_path, scripted=True, eval_rows=["what?"], max_steps=4, num_iterations=2)
    trainer.train()
    trainer.close()
    # Two batches, between an evaluation before them and one after.
    assert trainer.rollout.calls == ["publish", "generate", "release"] * 4 + ["close"]


def test_fast_inference_false_chooses_transformers(kit):
    base = kit.base()
    base.fp8lora_rollout_options = {"fast_inference": False, "max_lora_rank": 64}
    assert isinstance(start_rollout(kit.policy(base), GRPOConfig(), 32), TransformersRollout)


def test_a_model_that_vllm_cannot_serve_defaults_to_transformers(kit):
    model = kit.policy(use_dora=True)
    assert isinstance(start_rollout(model, GRPOConfig(), 32), TransformersRollout)


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_asking_for_an_absent_vllm_says_how_to_get_it(kit):
    base = kit.base()
    base.fp8lora_rollout_options = {"fast_inference": True}
    with pytest.raises(ModuleNotFoundError, match=r"fp8lora\[vllm\]"):
        start_rollout(kit.policy(base), GRPOConfig(), 32)


@pytest.mark.parametrize("fp8", [False, "row"])
def test_a_window_applies_to_a_prompt_longer_than_the_data_sets(kit, tmp_path, fp8):
    model = kit.policy(kit.base("mistral", sliding_window=8), fp8=fp8)
    trainer = kit.grpo(tmp_path, model, rows=[{"prompt": "7?"}], max_completion_length=4)
    trainer.score(batch := trainer.generate([{"prompt": "what is 1 + 2 + 3 + 4 + 5 + 6?"}]))
    assert trainer.update(batch)["logprob_gap"] < 1e-4


def test_min_p_is_transformers_and_comes_first():
    logits = torch.randn(50, 200) * 3
    expected = TopPLogitsWarper(0.8)(None, MinPLogitsWarper(0.1)(None, logits / 0.7))
    torch.testing.assert_close(kept_logits(logits, Sampling(1, 0.7, 0.8, min_p=0.1)), expected)


@pytest.mark.parametrize("scripted", [False, True], ids=["transformers", "four-methods"])
def test_a_completion_ends_with_its_first_stop_string(kit, tmp_path, scripted):
    strings = [first + second for first in "abcdef" for second in "0123456789"]
    options = {"scripted": scripted, "max_completion_length": 60}
    whole = kit.grpo(tmp_path, **options).generate().completions
    trainer = kit.grpo(tmp_path, stop_strings=[*strings, "<end>"], **options)
    batch, decode = trainer.generate(), trainer.processing_class.decode
    assert batch.completions != whole
    for completion, uncut in zip(batch.completions, whole, strict=True):
        ends = (n for n in range(61) if decode(uncut.token_ids[:n]).endswith(tuple(strings)))
        end = next(ends, None)
        assert completion.token_ids == uncut.token_ids[:end]
        assert completion.truncated == (uncut.truncated and end is None)
    trainer.score(batch)
    assert trainer.update(batch)["logprob_gap"] < 1e-4


def test_decoding_stops_once_every_sequence_has_a_stop_string(kit):
    model, passes = kit.policy(), []
    model.get_input_embeddings().register_forward_hook(lambda *unused: passes.append(1))
    sampling = Sampling(200, stop_strings=StopStrings(kit.tokenizer(), list("abcdefghij")))
    completions = TransformersRollout(model).generate([[13]], 4, sampling, seed=0)
    assert len(passes) == max(len(completion.token_ids) for completion in completions) < 50
