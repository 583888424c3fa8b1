"""A hybrid, trained from nothing to recall a token at times, learns by GRPO to do so always."""

from contextlib import closing
from statistics import fmean

import pytest
import torch

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.rollout.vllm.engine.limits import EXACT_GAP

SHAPE = {"layer_types": ["linear_attention", "full_attention"], "hidden_size": 128}
SHAPE |= {"intermediate_size": 128, "num_attention_heads": 2, "head_dim": 128}
SHAPE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "initializer_range": 0.02}
WORDS, FILLER, LENGTH = (10, 14), (20, 28), 18  # The answer lies past a chunk's boundary.


def prompts(count):
    return torch.cat(
        [torch.randint(*WORDS, (count, 1)), torch.randint(*FILLER, (count, LENGTH - 1))], dim=1
    )


def pretrained(lab):
    """Its answer is the first token in a third of its lessons, and any word in the others."""
    model = lab.base("qwen3_5_text", **SHAPE).float()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(150):
        ids = prompts(64)
        answers = ids[:, 0].where(torch.rand(64) < 1 / 3, torch.randint(*WORDS, (64,)))
        logits = model(ids.to(lab.device), use_cache=False).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, answers.to(lab.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.bfloat16()


def recalls(prompts, completion_ids):
    return [float(own[0] == prompt[0]) for prompt, own in zip(prompts, completion_ids, strict=True)]


@pytest.mark.gpu
def test_grpo_raises_the_reward_with_a_nil_gap(lab, tmp_path):
    model = lab.policy(fp8lora.quantize_model(pretrained(lab)))
    sizes = {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 2}
    options = {"max_steps": 40, "learning_rate": 2e-3, "use_vllm": True, "disable_tqdm": True}
    rows = [{"prompt": prompt} for prompt in prompts(320).tolist()]
    config = GRPOConfig(tmp_path, **sizes, **options)
    with closing(GRPOTrainer(model, recalls, config, rows)) as trainer:
        history = trainer.train()
    rewards = [step["reward"] for step in history]
    assert rewards[0] < 0.6 and fmean(rewards[-5:]) > 0.8, rewards
    assert max(step["logprob_gap"] for step in history) < EXACT_GAP
