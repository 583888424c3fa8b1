"""GRPO on a frozen FP8 model, with prompts and a reward of your own.

python examples/grpo.py [MODEL] [STEPS]
"""

import random
import re
import sys

import peft
import torch

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer


def make_rows(count):
    """Every column but `prompt` reaches the reward functions as a keyword."""
    generator, rows = random.Random(0), {}
    while len(rows) < count:
        a, b, c = numbers = generator.sample(range(10, 100), 3)
        prompt = f"Q: Which is the smallest: {a}, {b} or {c}?\nA: The smallest is"
        rows[frozenset(numbers)] = {"prompt": prompt, "smallest": min(numbers)}
    return list(rows.values())


def is_smallest(completions, smallest, **kwargs):
    answers = (re.findall(r"\d+", completion)[:1] for completion in completions)
    return [float(a == [str(s)]) for a, s in zip(answers, smallest, strict=True)]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps="30"):
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = fp8lora.from_pretrained(name, load_in_fp8=True, dtype=dtype)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = fp8lora.get_peft_model(model, lora)

    rows = make_rows(2048)
    config = GRPOConfig(
        max_steps=int(steps),
        learning_rate=2e-4,
        num_generations=8,
        per_device_train_batch_size=64,
        max_completion_length=4,
        eval_steps=10,
    )
    trainer = GRPOTrainer(model, [is_smallest], config, rows[128:], eval_dataset=rows[:128])
    history = trainer.train()
    trainer.close()

    before, after = history[0]["initial_eval_reward"], history[-1]["eval_reward"]
    print(f"Held-out accuracy went from {before:.0%} to {after:.0%}. See {trainer.output_dir}")


if __name__ == "__main__":
    main(*sys.argv[1:])
