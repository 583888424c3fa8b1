"""A step of stock `trl.GRPOTrainer`, on an FP8 base and with `trl_rollout_func`.

Qwen3-8B's shapes, random weights, r=32, 8 prompts x 8 completions, 256 + 512 tokens. TRL updates on
one group at a time. It leaves its own settings on the model, so measure anything else first.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import datasets
import torch
import transformers
import trl
import turns
from contenders import Contender, Shared, Workload
from tool_turns import random_words, word_tokenizer

from fp8lora.rollout import trl_rollout_func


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


def time_trl_step(contender: Shared, work: Workload, repeats: int = 2) -> turns.Result:
    model, clock, generating, gaps = contender.model, Clock(work), [], []
    sample = trl_rollout_func(model, rollout=contender.rollout)

    def timed(prompts: list[str], trainer: Any) -> dict[str, Any]:
        seconds, output = turns.seconds(work, sample, prompts, trainer)
        generating.append(seconds)
        if not gaps:  # The first step only warms up.
            gaps.append(uncorrected_gap(model, output, work.generations))
        return output

    def reward(completion_ids: list[list[int]], **unused: Any) -> list[float]:
        return [float(sum(ids)) for ids in completion_ids]

    prompts = [random_words(work, work.prompt_tokens) for _ in range(work.prompts * (1 + repeats))]
    rows = datasets.Dataset.from_dict({"prompt": prompts})
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=work.generations,
            gradient_accumulation_steps=work.prompts,
            num_generations=work.generations,
            max_completion_length=work.new_tokens,
            max_steps=1 + repeats,
            use_cpu=work.device.type == "cpu",
            bf16=False,  # The model is bf16 already.
            save_strategy="no",
            disable_tqdm=True,
        )
        tokenizer = word_tokenizer(work.config.vocab_size)
        options = {"callbacks": [clock], "rollout_func": timed}
        trl.GRPOTrainer(model, reward, args, rows, None, tokenizer, **options).train()
    return {
        "benchmark": "trl step",
        "trl": trl.__version__,
        "step_ms": round(1e3 * statistics.median(clock.seconds[1:]), 1),
        "generate_ms": round(1e3 * statistics.median(generating[1:]), 1),
        "uncorrected_logprob_gap": round(gaps[0], 5),
    }


def measure(
    name: str, contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    yield time_trl_step(contender, work, args.repeats)


if __name__ == "__main__":
    turns.conclude(turns.run(measure, turns.parser(__doc__, ["fp8lora"]).parse_args()), [])
