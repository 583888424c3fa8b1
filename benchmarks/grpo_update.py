"""A GRPO update alone, on random weights and random tokens: fp8lora beside bf16 PEFT with Liger.

Both run in `GRPOTrainer` at its defaults, so the peer too has packed rows, shared prompts and the
chunked loss. No group has equal rewards.
"""

import argparse
import gc
import json
import math
import random
import statistics
from typing import Any

import torch
from shapes import MODELS
from train_step import OURS, build, kernel_ms, with_liger
from workloads import WORKLOADS, Lengths, arbitrary_reward

from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.rollout import Completion

PEER = "peft-liger"


class RandomRollout:
    """Stands where the sampler would, which is not timed here."""

    def __init__(self, lengths: Lengths, vocabulary: int) -> None:
        self._lengths, self._vocabulary = lengths, vocabulary

    def generate(self, prompts: Any, num_generations: int, sampling: Any, seed: int) -> Any:
        torch.cuda.empty_cache()  # as the vLLM sampler does, to get its KV cache back
        draw, logprob = random.Random(seed), -math.log(self._vocabulary)
        return [
            Completion(draw.choices(range(self._vocabulary), k=length), [logprob] * length, False)
            for length in self._lengths.completions
        ]

    def publish(self) -> None:
        pass

    release = close = publish


def build_policy(contender: str, args: argparse.Namespace) -> Any:
    model = build("peft" if contender == PEER else contender, MODELS[args.model], args.rank, "cuda")
    return with_liger(model) if contender == PEER else model


def measure(model: Any, lengths: Lengths, args: argparse.Namespace) -> dict[str, Any]:
    vocabulary, draw = model.config.vocab_size, random.Random(0)
    prompts = len(lengths.completions) // lengths.generations
    rows = [{"prompt": draw.choices(range(vocabulary), k=lengths.prompt)} for _ in range(prompts)]
    config = GRPOConfig(
        per_device_train_batch_size=len(lengths.completions),
        num_generations=lengths.generations,
        max_completion_length=max(lengths.completions),
        max_steps=args.warmup + args.steps + 1,
        learning_rate=1e-6,
        max_logprob_gap=None,  # the tokens were not sampled from the model
        gradient_checkpointing="auto",
    )
    rollout = RandomRollout(lengths, vocabulary)
    trainer = GRPOTrainer(model, arbitrary_reward, config, rows, rollout=rollout)

    def scored() -> Any:
        trainer.score(batch := trainer.generate())
        assert batch.metrics["frac_reward_zero_std"] == 0
        return batch

    torch.cuda.reset_peak_memory_stats()
    times = [trainer.update(scored())["time/update"] for _ in range(args.warmup + args.steps)]
    result = {
        "tokens": prompts * lengths.prompt + sum(lengths.completions),
        "seconds": round(statistics.median(times[args.warmup :]), 3),
        "each": [round(seconds, 3) for seconds in times],
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
    }
    if args.profile:
        batch = scored()
        result["kernel_ms"] = kernel_ms(lambda: trainer.update(batch), listed=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, PEER], default=["row", PEER])
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["equal", "long-tailed"]
    )
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="list each update's kernels")
    args = parser.parse_args()
    for contender in args.contenders:
        model = build_policy(contender, args)
        for workload in args.workloads:
            record = {"gpu": torch.cuda.get_device_name(), "model": args.model}
            record |= {"contender": contender, "workload": workload}
            print(json.dumps(record | measure(model, WORKLOADS[workload], args)), flush=True)
            gc.collect()
        del model
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
