"""A whole GRPO step: fp8lora against vLLM's own FP8 and LoRA, with a bf16 PEFT and Liger update.

Qwen3-8B's shapes, random weights, r=32, the lengths in workloads.py, and no group with equal
rewards. Both sides run the same `GRPOTrainer`, so the peer also trains without padding, on our
attention, and computes a group's prompt once. Peak memory is of the process's live tensors.
"""

import argparse
import statistics
from collections.abc import Iterator
from typing import Any

import decode
import tool_turns
import torch
import turns
from contenders import Colocated, Contender, Shared, Workload
from scripted import ScriptedLengths
from workloads import WORKLOADS, arbitrary_reward

from fp8lora.grpo import GRPOConfig, GRPOTrainer

PEER = "vllm-fp8-lora"
README_WORKLOADS = ["equal", "long-tailed", "long-tailed-stale"]


def _drafts(contender: Contender) -> bool:
    return isinstance(contender, Shared) and contender.rollout.pace is not None


def make_trainer(contender: Contender, work: Workload, name: str, steps: int) -> GRPOTrainer:
    lengths = work.sized(WORKLOADS[name.removesuffix("-stale")])
    staleness = 2 if name.endswith("-stale") else 0
    steps += staleness  # never taken: near its end, a run starts no extra groups
    prompts = decode.random_prompts(work, lengths.prompts * steps, lengths.prompt)
    config = GRPOConfig(
        per_device_train_batch_size=len(lengths.completions),
        num_generations=lengths.generations,
        max_completion_length=max(lengths.completions),
        max_steps=steps,
        max_staleness=staleness,
        learning_rate=1e-6,
        speculation="auto" if _drafts(contender) else "off",
        max_logprob_gap=None,  # the stock engine has random weights of its own
    )
    rows = [{"prompt": prompt} for prompt in prompts]
    rollout = ScriptedLengths(contender.rollout, lengths.prompt, lengths.completions)
    return GRPOTrainer(contender.model, arbitrary_reward, config, rows, rollout=rollout)


def time_steps(
    contender: Contender, work: Workload, name: str, warmup: int, repeats: int
) -> turns.Result:
    trainer = make_trainer(contender, work, name, warmup + repeats)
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

    tokens, updates = [], []
    for _ in range(warmup + repeats):
        phase("publish")
        batch = phase("generate")
        phase("score", batch)
        updates.append(phase("update", batch))
        tokens.append(batch.total_tokens)
        assert batch.metrics["frac_reward_zero_std"] == 0
    means = {name: statistics.fmean(values[warmup:]) for name, values in times.items()}
    result = {
        "benchmark": "grpo step",
        "workload": name,
        "step_ms": round(1e3 * sum(means.values()), 1),
        "phase_ms": {name: round(1e3 * value, 1) for name, value in means.items()},
        "each_s": [round(sum(step), 2) for step in zip(*times.values(), strict=True)],
        "completion_tokens": tokens,
        "peak_gib": peaks,
    }
    if _drafts(contender):
        rates = [round(update["speculation/tokens_per_step"], 2) for update in updates]
        result["scripted_tokens_per_step"] = rates
        result["lessons_s"] = [round(update["speculation/lesson_seconds"], 2) for update in updates]
    elif isinstance(contender, Shared):
        result["largest_gap"] = max(update["logprob_gap"] for update in updates)
    return result


def measure_steps(
    contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    for index, name in enumerate(args.workloads):
        if name.endswith("-stale"):
            if isinstance(contender, Shared):
                # The first three steps fill the backlog, and sample far more than they train on.
                yield time_steps(contender, work, name, 3, 4)
        elif name in ("equal", "documents"):
            # The first update measures its memory, and the second may then keep the cache mapped.
            yield time_steps(contender, work, name, 2, args.repeats)
        else:
            yield time_steps(contender, work, name, int(index == 0), 1)


def measure(
    name: str, contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    if not isinstance(contender, Colocated):
        if args.decode:
            yield from decode.measure_and_profile(name, contender, work, args)
        yield from measure_steps(contender, work, args)
    if args.tools and isinstance(contender, Shared):
        yield from tool_turns.measure(name, contender, work, args)
    if args.trl:
        import trl_step  # which needs TRL

        yield from trl_step.measure(name, contender, work, args)


if __name__ == "__main__":
    parser = turns.parser(__doc__, ["fp8lora", PEER])
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*README_WORKLOADS, "wide", "reasoning", "documents"],
        default=README_WORKLOADS,
    )
    parser.add_argument("--decode", action="store_true", help="also run decode.py's measurements")
    parser.add_argument("--tools", action="store_true", help="also run tool_turns.py's")
    parser.add_argument("--trl", action="store_true", help="also run trl_step.py's")
    arguments = parser.parse_args()
    steps = [({"workload": name}, "step_ms", PEER) for name in arguments.workloads]
    turns.conclude(turns.run(measure, arguments), [*steps, decode.comparison(arguments)])
