"""Decode speed with an adapter on every linear layer: fp8lora against vLLM's own LoRA.

Qwen3-8B's shapes, random weights, r=32, 128 + 256 tokens, temperature 1, with log-probs.
"""

import argparse
import random
import statistics
from collections.abc import Iterator

import turns
from contenders import Contender, Shared, Workload
from routing import spread
from torch.profiler import ProfilerActivity, profile
from train_step import busy_ms
from workloads import CONTEXTS

from fp8lora.rollout import Sampling

DEFAULT = ["fp8lora", "fp8lora-weight-only", "vllm-fp8-lora", "vllm-bf16-lora"]
PROFILED_STEPS = 16


def random_prompts(work: Workload, count: int, length: int) -> list[list[int]]:
    return [random.choices(range(work.config.vocab_size), k=length) for _ in range(count)]


def time_decode(contender: Contender, work: Workload, batch: int, repeats: int) -> turns.Result:
    def generate(new_tokens: int) -> float:
        prompts = random_prompts(work, batch, work.prompt_tokens // 2)  # never in the prefix cache
        request = prompts, 1, Sampling(new_tokens), 0
        return turns.seconds(work, contender.rollout.generate, *request)[0]

    steps = work.new_tokens // 2 - 1
    generate(8)
    prefill = statistics.median(generate(1) for _ in range(3))
    times = sorted((generate(1 + steps) - prefill) / steps for _ in range(repeats))
    step = statistics.median(times)
    return {
        "benchmark": "decode",
        "batch": batch,
        "step_ms": round(1e3 * step, 3),
        "range_ms": [round(1e3 * times[0], 3), round(1e3 * times[-1], 3)],
        "tokens_per_s": round(batch / step),
        "prefill_ms": round(1e3 * prefill, 1),
    }


def time_context(contender: Contender, work: Workload, name: str, repeats: int) -> turns.Result:
    """The prompts are in the prefix cache by the time that the clock runs."""
    lengths = work.sized(CONTEXTS[name])
    prompts, steps = (
        random_prompts(work, lengths.prompts, lengths.prompt),
        lengths.completions[0] - 1,
    )

    def generate(new_tokens: int) -> float:
        request = prompts, lengths.generations, Sampling(new_tokens), 0
        return turns.seconds(work, contender.rollout.generate, *request)[0]

    generate(2)
    step = statistics.median((generate(1 + steps) - generate(1)) / steps for _ in range(repeats))
    return {"benchmark": "decode", "context": name, "step_ms": round(1e3 * step, 3)}


def count_experts(contender: Contender, work: Workload) -> turns.Result:
    """A decode step is a CUDA graph, which hides its routers. As many tokens stand in for it, from
    the end of a step of prompts, which is too large for a graph."""
    with contender.watch_routers() as choices:
        prompts = random_prompts(work, work.prompts, work.prompt_tokens)
        contender.rollout.generate(prompts, 1, Sampling(1), 0)
    last = [chosen[-work.batch :] for chosen in choices[: work.config.num_hidden_layers]]
    return spread(last, work.config.num_experts) if last else {}


def profile_decode(contender: Contender, work: Workload) -> turns.Result:
    # One token past whole cached blocks, so that the second call has nothing to prefill.
    prompts = random_prompts(work, work.batch, work.prompt_tokens + 1)
    steps = min(PROFILED_STEPS, work.new_tokens - 1)
    contender.rollout.generate(prompts, 1, Sampling(1), 0)
    on_gpu = work.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        contender.rollout.generate(prompts, 1, Sampling(steps), 0)
    rows = [
        (e.self_device_time_total if on_gpu else e.self_cpu_time_total, e.count, e.key)
        for e in trace.key_averages()
    ]
    return {
        "benchmark": "decode profile",
        "busy_us_per_step": round(1e3 * busy_ms(trace) / steps),
        "us_calls_kernel": [
            [round(time / steps), round(count / steps), name[:110]]
            for time, count, name in sorted(rows, reverse=True)[:14]
        ],
    }


def measure(
    name: str, contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    yield time_decode(contender, work, work.batch, args.repeats)
    yield time_decode(contender, work, work.generations, repeats=1)
    for context in args.contexts:
        yield time_context(contender, work, context, args.repeats)
    if work.lora.target_parameters:
        yield {"benchmark": "decode routing"} | count_experts(contender, work)


def measure_and_profile(
    name: str, contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    yield from measure(name, contender, work, args)
    if args.profile and isinstance(contender, Shared):
        yield profile_decode(contender, work)


def comparison(args: argparse.Namespace) -> tuple[turns.Result, str, str]:
    wanted = {"benchmark": "decode", "batch": turns.workload(args.tiny, args.model).batch}
    return wanted, "step_ms", "vllm-fp8-lora"


if __name__ == "__main__":
    arguments = turns.parser(__doc__, DEFAULT).parse_args()
    turns.conclude(turns.run(measure_and_profile, arguments), [comparison(arguments)])
