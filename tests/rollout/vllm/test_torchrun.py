"""Under torchrun each rank runs its own engine. This file is also the ranks' script."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def test_two_ranks_train_with_an_engine_each(lab, tmp_path):
    if lab.device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or vLLM's CPU build")
    lab.base().save_pretrained(tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = [f"--master-addr={host}", f"--master-port={port}"]
    command = [*launch, *address, __file__, str(tmp_path)]
    subprocess.run(command, env=lab.offline_environment, check=True, timeout=900)

    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first["sampler"] == second["sampler"] == "VLLMRollout"
    assert first["samples"] != second["samples"]
    assert first["adapter"] == second["adapter"] > 0
    assert max(first["gaps"]) < 0.05
    assert first["ranks_after_close"] == 2


def train_one_rank(folder):
    import peft

    import fp8lora
    from fp8lora.grpo import GRPOConfig, GRPOTrainer

    samples = []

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
    dist.destroy_process_group()


if __name__ == "__main__":
    train_one_rank(Path(sys.argv[1]))
