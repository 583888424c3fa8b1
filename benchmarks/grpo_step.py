"""A whole GRPO step: fp8lora against bf16 PEFT with vLLM's own LoRA.

Qwen3-8B's shapes, random weights, r=32, 8 prompts x 8 completions, 256 + 512 tokens, and no group
with equal rewards. Both sides run the same `GRPOTrainer`, so the baseline also trains without
padding and computes a group's prompt once. Peak memory is of the process's live tensors.
"""

import argparse
import statistics
from collections.abc import Iterator
from typing import Any

import decode
import torch
import turns
from contenders import Contender, Shared, Workload

from fp8lora.grpo import GRPOConfig, GRPOTrainer

BASELINE = "vllm-bf16-lora"
DEFAULT = ["fp8lora", BASELINE, "fp8lora-fp8-activations"]


def arbitrary_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids)) for ids in completion_ids]


def time_steps(contender: Contender, work: Workload, repeats: int) -> turns.Result:
    prompts = decode.random_prompts(work, work.prompts * (1 + repeats), work.prompt_tokens)
    config = GRPOConfig(
        per_device_train_batch_size=work.batch,
        num_generations=work.generations,
        max_completion_length=work.new_tokens,
        max_steps=1 + repeats,
        learning_rate=1e-6,
        max_logprob_gap=None,  # the stock engine has random weights of its own
    )
    rows = [{"prompt": prompt} for prompt in prompts]
    trainer = GRPOTrainer(
        contender.model, arbitrary_reward, config, rows, rollout=contender.rollout
    )
    on_gpu = work.device.type == "cuda"
    times: dict[str, list[float]] = {}
    peaks: dict[str, float] = {}

    def phase(name: str, *arguments: Any) -> Any:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        elapsed, value = turns.seconds(work, getattr(trainer, name), *arguments)
        times.setdefault(name, []).append(elapsed)
        if on_gpu:
            # PyTorch still counts a KV cache whose memory is unmapped.
            unmapped = 0 if name == "generate" else contender.released_bytes
            peaks[name] = round((torch.cuda.max_memory_allocated() - unmapped) / 2**30, 2)
        return value

    for _ in range(1 + repeats):
        phase("publish")
        batch = phase("generate")
        phase("score", batch)
        metrics = phase("update", batch)
        assert all(len(c.token_ids) == work.new_tokens for c in batch.completions)
        assert batch.metrics["frac_reward_zero_std"] == 0
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    result = {
        "benchmark": "grpo step",
        "step_ms": round(1e3 * sum(medians.values()), 1),
        "phase_ms": {name: round(1e3 * value, 1) for name, value in medians.items()},
        "peak_gib": peaks,
    }
    if isinstance(contender, Shared):
        result |= {name: round(metrics[name], 5) for name in ("logprob_gap", "sampler_kl")}
    return result


def measure(
    name: str, contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    if args.decode:
        yield from decode.measure(name, contender, work, args)
    if name != "vllm-fp8-lora":  # no stock trainer runs on its weights
        yield time_steps(contender, work, args.repeats)
    if args.profile and isinstance(contender, Shared):
        yield decode.profile_decode(contender, work)


if __name__ == "__main__":
    parser = turns.parser(__doc__, DEFAULT)
    parser.add_argument("--decode", action="store_true", help="also run decode.py's measurements")
    arguments = parser.parse_args()
    step = {"benchmark": "grpo step"}, "step_ms", BASELINE
    turns.conclude(turns.run(measure, arguments), [step, decode.comparison(arguments)])
