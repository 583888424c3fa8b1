"""What each of torchrun's ranks holds of one model, and a short GRPO step on it. It times nothing.

The weights are random. Their checkpoint is in bf16, and is written at the first run.
"""

import argparse
import json
import os
from pathlib import Path

import peft
import torch
from filelock import FileLock
from load_memory import GIB, write_checkpoint
from shapes import MODELS
from workloads import arbitrary_reward

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.memory.outline import outline
from fp8lora.memory.resident import resident

LORA = peft.LoraConfig(r=32, target_modules="all-linear")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--model", choices=MODELS, default="qwen3-32b")
    args = parser.parse_args()
    folder, ranks = args.folder / args.model, int(os.environ["WORLD_SIZE"])
    with FileLock(folder / "writing.lock"):
        if not (folder / "model.safetensors.index.json").exists():
            write_checkpoint(MODELS[args.model], folder, "cpu")

    config = GRPOConfig(
        max_steps=2,
        per_device_train_batch_size=8,
        max_completion_length=8,
        learning_rate=1e-4,
        use_vllm=True,
        disable_tqdm=True,
    )
    whole = resident(outline(folder, lambda base: LORA, dtype="bfloat16"), config, 1).weights
    base = fp8lora.from_pretrained(folder, tensor_parallel_size=ranks)
    result = {"model": args.model, "ranks": ranks, "whole_gib": whole / GIB}
    if base.device.type == "cuda":
        result["device"] = torch.cuda.get_device_name()
        result["share"] = torch.cuda.memory_allocated() / whole
        result["peak_share"] = torch.cuda.max_memory_allocated() / whole
    print(json.dumps(result), flush=True)

    rows = [{"prompt": list(range(first, first + 64))} for first in (10, 80)]
    trainer = GRPOTrainer(fp8lora.get_peft_model(base, LORA), arbitrary_reward, config, rows)
    for step in trainer.train():
        print(json.dumps({name: step[name] for name in ("grad_norm", "logprob_gap")}), flush=True)


if __name__ == "__main__":
    main()
