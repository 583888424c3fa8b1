"""A step of stock `trl.GRPOTrainer`: on an FP8 base with `trl_rollout_func`, and as people run it.

Qwen3-8B's shapes, random weights, r=32, 8 prompts x 8 completions, 256 + 512 tokens. TRL updates on
one group at a time. It leaves its own settings on the model, so measure anything else first.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import datasets
import torch
import transformers
import trl
import turns
from contenders import Colocated, Contender, Shared, Workload, random_policy
from tool_turns import random_words, word_tokenizer
from workloads import arbitrary_reward

from fp8lora.rollout import trl_rollout_func

STEPS = 4  # the first two warm up


class Clock(transformers.TrainerCallback):
    def __init__(self, work: Workload) -> None:
        self.seconds: list[float] = []
        self._synchronize = torch.get_device_module(work.device).synchronize

    def on_step_begin(self, *unused: Any, **more: Any) -> None:
        self._synchronize()
        self._start = time.perf_counter()

    def on_step_end(self, *unused: Any, **more: Any) -> None:
        self._synchronize()
        self.seconds.append(time.perf_counter() - self._start)


@torch.no_grad()
def uncorrected_gap(model: Any, output: dict[str, Any], count: int) -> float:
    """Between the sampler and the model's own forward pass, which is what TRL trains on."""
    gaps = []
    for prompt, ids, sampled in list(zip(*output.values(), strict=True))[:count]:
        tokens = torch.tensor([prompt + ids], device=model.device)
        logits = model(input_ids=tokens, use_cache=False).logits[0, len(prompt) - 1 : -1]
        own = logits.float().log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])
        gaps.append((own[:, 0].cpu() - torch.tensor(sampled)).abs())
    return torch.cat(gaps).mean().item()


def train(model: Any, work: Workload, rollout_func: Any = None) -> turns.Result:
    """With no `rollout_func`, TRL samples with its own colocated vLLM."""
    prompts = [random_words(work, work.prompt_tokens) for _ in range(work.prompts * STEPS)]
    rows, clock = datasets.Dataset.from_dict({"prompt": prompts}), Clock(work)
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=work.generations,
            gradient_accumulation_steps=work.prompts,
            num_generations=work.generations,
            max_completion_length=work.new_tokens,
            max_steps=STEPS,
            use_vllm=rollout_func is None,
            use_cpu=work.device.type == "cpu",
            bf16=work.device.type == "cuda",
            save_strategy="no",
            disable_tqdm=True,
        )
        tokenizer = word_tokenizer(work.config.vocab_size)
        options = {"callbacks": [clock], "rollout_func": rollout_func}
        trl.GRPOTrainer(model, arbitrary_reward, args, rows, None, tokenizer, **options).train()
    return {
        "benchmark": "trl step",
        "trl": trl.__version__,
        "step_ms": round(1e3 * statistics.fmean(clock.seconds[2:]), 1),
        "each_s": [round(seconds, 2) for seconds in clock.seconds],
    }


def time_with_our_sampler(contender: Shared, work: Workload) -> turns.Result:
    model, generating, gaps = contender.model, [], []
    sample = trl_rollout_func(model, rollout=contender.rollout)

    def timed(prompts: list[str], trainer: Any) -> dict[str, Any]:
        seconds, output = turns.seconds(work, sample, prompts, trainer)
        generating.append(seconds)
        if not gaps:
            gaps.append(uncorrected_gap(model, output, work.generations))
        return output

    return train(model, work, timed) | {
        "generate_ms": round(1e3 * generating[-1], 1),
        "uncorrected_logprob_gap": round(gaps[0], 5),
    }


def measure(
    name: str, contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    if isinstance(contender, Shared):
        yield time_with_our_sampler(contender, work)
    elif isinstance(contender, Colocated):
        with mock.patch("trl.generation.vllm_generation.LLM", return_value=contender.awake()):
            yield train(random_policy(work, scaling=None), work)


if __name__ == "__main__":
    arguments = turns.parser(__doc__, ["fp8lora", "trl-colocated"]).parse_args()
    comparison = {"benchmark": "trl step"}, "step_ms", "trl-colocated"
    turns.conclude(turns.run(measure, arguments), [comparison])
