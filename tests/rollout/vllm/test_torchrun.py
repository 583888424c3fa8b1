"""Each rank runs its own engine. This file is also the ranks' script."""

import json
import runpy
from pathlib import Path

import peft
import torch
import torch.distributed as dist

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer

run_ranks = runpy.run_path(str(Path(__file__).parents[2] / "parallel/conftest.py"))["run_ranks"]


def test_two_ranks_train_with_an_engine_each(lab, tmp_path):
    lab.base().save_pretrained(tmp_path / "model")
    run_ranks(2, lab.device, __file__, tmp_path)

    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first["sampler"] == second["sampler"] == "VLLMRollout"
    assert first["samples"] != second["samples"]
    assert first["adapter"] == second["adapter"] > 0
    assert max(first["gaps"]) < 0.05
    assert first["ranks_after_close"] == 2


def run_as_one_rank(folder):
    folder, samples = Path(folder), []

    def reward(completion_ids, **_):
        samples.extend(completion_ids)
        return [float(sum(ids)) for ids in completion_ids]

    base = fp8lora.from_pretrained(folder / "model", activations="bf16")
    model = fp8lora.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    config = GRPOConfig(
        output_dir=folder / "run",
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        learning_rate=1e-2,
        save_steps=0,
    )
    trainer = GRPOTrainer(model, reward, config, [{"prompt": [1, 2, 3]}] * 4)
    if dist.get_rank() == 1:  # It starts its engine alone.
        trainer.complete([[1, 2]])
    history = trainer.train()
    if dist.get_rank() == 0:  # For a longer prompt, it starts its engine again.
        trainer.complete([[1, 2, 3] * 9])
    sampler = type(trainer.rollout).__name__
    trainer.close()

    ranks = torch.ones((), device=base.device)
    dist.all_reduce(ranks, group=dist.new_group())
    result = {
        "sampler": sampler,
        "samples": samples,
        "adapter": sum(p.abs().sum().item() for n, p in model.named_parameters() if "lora_B" in n),
        "gaps": [step["logprob_gap"] for step in history],
        "ranks_after_close": ranks.item(),
    }
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(result))
