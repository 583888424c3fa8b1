"""TRL's SFTTrainer: python trl_sft.py MODEL OUTPUT_DIR [CHECKPOINT]"""

import sys

import peft
import torch
import transformers
import trl
from datasets import Dataset

import fp8lora


def main(name, output_dir, checkpoint=None, steps=20):
    transformers.set_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = fp8lora.get_peft_model(fp8lora.from_pretrained(name), config)
    rows = [
        {"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(5) for b in range(5)
    ]
    trainer = trl.SFTTrainer(
        model,
        args=trl.SFTConfig(
            output_dir,
            max_steps=steps,
            save_steps=steps // 2,
            learning_rate=1e-3,
            bf16=torch.cuda.is_available(),
        ),
        train_dataset=Dataset.from_list(rows),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
