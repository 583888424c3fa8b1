"""TRL's GRPOTrainer: python trl_grpo.py MODEL OUTPUT_DIR [CHECKPOINT]"""

import sys

import peft
import torch
import transformers
import trl
from datasets import Dataset

import fp8lora


def mentions_answer(completions, answer, **_):
    return [
        float(str(sum_) in text.split()) for text, sum_ in zip(completions, answer, strict=True)
    ]


def main(name, output_dir, checkpoint=None, steps=20):
    transformers.set_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = fp8lora.get_peft_model(fp8lora.from_pretrained(name), config)
    rows = [{"prompt": f"{a} + {b} =", "answer": a + b} for a in range(5) for b in range(5)]
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=mentions_answer,
        args=trl.GRPOConfig(
            output_dir,
            max_steps=steps,
            save_steps=steps // 2,
            learning_rate=1e-4,
            max_completion_length=6,
            bf16=torch.cuda.is_available(),
        ),
        train_dataset=Dataset.from_list(rows),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
