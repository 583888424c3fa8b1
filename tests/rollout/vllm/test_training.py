"""GRPO on vLLM, from a pre-quantized Qwen2 checkpoint, whose Q/K/V have biases."""

import peft
import pytest
import torch

import fp8lora
from fp8lora.checkpoint import quantize_checkpoint
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.rollout.vllm import VLLMRollout


def reward(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


@pytest.fixture(scope="module")
def checkpoint(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen2")
    lab.base("qwen2").save_pretrained(folder / "bf16")
    quantize_checkpoint(folder / "bf16", folder / "fp8", "block")
    return folder / "fp8"


def make_trainer(lab, checkpoint, output_dir, steps):
    base = fp8lora.from_pretrained(
        checkpoint, activations="bf16", fast_inference=True, max_lora_rank=8
    )
    torch.manual_seed(0)
    model = lab.policy(base)
    lab.update(model, seed=0)  # large, so that applying it twice or not at all would show
    config = GRPOConfig(
        output_dir=output_dir,
        max_steps=steps,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        temperature=0.7,
        top_p=0.9,
        learning_rate=3e-3,
        warmup_steps=3,
        save_steps=2,
        disable_tqdm=True,
        vllm_engine_kwargs={"enforce_eager": True},
    )
    return GRPOTrainer(model, reward, config, [{"prompt": lab.prompt(n)} for n in range(3, 11)])


@pytest.fixture(scope="module")
def unbroken(lab, checkpoint, tmp_path_factory):
    trainer = make_trainer(lab, checkpoint, tmp_path_factory.mktemp("run"), steps=4)
    assert isinstance(trainer.rollout, VLLMRollout)
    lab.assert_shares_weights(trainer.model, trainer.rollout)
    engine, update, asleep = trainer.rollout.llm.llm_engine, trainer.update, []
    trainer.update = lambda batch: asleep.append(engine.is_sleeping()) or update(batch)
    history = trainer.train()
    asleep.append(engine.is_sleeping())
    trainer.close()
    return trainer, history, asleep


def test_every_step_samples_the_current_policy_on_the_same_distribution(lab, unbroken):
    _, history, _ = unbroken
    assert len(history) == 4
    limit = 1e-5 if lab.device == "cuda" else 0.06
    assert all(step["logprob_gap"] < limit and step["grad_norm"] > 0 for step in history)


def test_the_cache_stays_mapped_from_the_second_update_until_the_end(lab, unbroken):
    if lab.device != "cuda":
        pytest.skip("vLLM's CPU build cannot release its KV cache")
    *_, asleep = unbroken
    assert asleep == [True, False, False, False, True]


def test_resume_applies_the_adapter_once_and_continues(lab, checkpoint, unbroken, tmp_path):
    first, history, _ = unbroken
    trainer = make_trainer(lab, checkpoint, tmp_path, steps=4)
    resumed = trainer.train(resume_from_checkpoint=first.output_dir / "checkpoint-2")
    trainer.close()
    assert [step["step"] for step in resumed] == [3, 4]
    assert all(step["logprob_gap"] < 0.06 for step in resumed)
    assert [s["learning_rate"] for s in resumed] == [s["learning_rate"] for s in history[2:]]
    assert resumed[0]["reward"] == history[2]["reward"]  # the same prompts, policy and seed
    found, expected = (peft.get_peft_model_state_dict(t.model) for t in (trainer, first))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
