"""Whether GRPO learns as much in a step with `max_staleness`, on completions of varied length.

SmolLM2 writes about a topic, and is paid for the share of its words that have no letter e.
"""

import argparse
import itertools
import json
import re
import statistics
import tempfile
from importlib.metadata import version
from typing import Any

import peft
import torch

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer

FORMS = "Tell a story about", "Write a letter about", "Explain", "Describe", "Write an essay on"
TOPICS = "rain", "trains", "bread", "chess", "owls", "the moon", "maps", "music", "volcanoes", "ice"
METRICS = "reward", "completions/mean_length", "logprob_gap", "stale/share", "stale/logprob_gap"


def has_no_e(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    texts = (re.findall(r"[a-z]+", messages[0]["content"].lower()) for messages in completions)
    return [sum("e" not in word for word in words) / max(len(words), 50) for words in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-staleness", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--longest", type=int, default=384, help="tokens in a completion")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = fp8lora.get_peft_model(fp8lora.from_pretrained(args.model, load_in_fp8=True), lora)
    requests = (f"{form} {topic}." for form, topic in itertools.product(FORMS, TOPICS))
    rows = [{"prompt": [{"role": "user", "content": request}]} for request in requests]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            seed=args.seed,
            max_steps=args.steps,
            max_staleness=args.max_staleness,
            per_device_train_batch_size=8 * args.groups,
            max_completion_length=args.longest,
            learning_rate=2e-4,
            use_vllm=True,
            gradient_checkpointing=True,  # so that several runs can share a GPU
            save_steps=0,
        )
        trainer: Any = GRPOTrainer(model, has_no_e, config, rows)
        history = trainer.train()
    curves = {name: [step[name] for step in history] for name in METRICS if name in history[0]}
    ends = {"first": curves["reward"][:5], "last": curves["reward"][-5:]}
    summary = {f"{end}_5_rewards": statistics.fmean(values) for end, values in ends.items()}
    facts = {"vllm": version("vllm"), "exact": trainer.rollout.exact}
    print(json.dumps(vars(args) | facts | summary | curves))


if __name__ == "__main__":
    main()
