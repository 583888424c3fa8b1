"""transformers' Trainer: python transformers_trainer.py MODEL OUTPUT_DIR [CHECKPOINT]"""

import sys

import peft
import torch
import transformers

import fp8lora


def main(name, output_dir, checkpoint=None, steps=20):
    transformers.set_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = fp8lora.get_peft_model(fp8lora.from_pretrained(name), config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    trainer = transformers.Trainer(
        model,
        args=transformers.TrainingArguments(
            output_dir,
            max_steps=steps,
            save_steps=steps // 2,
            learning_rate=1e-3,
            bf16=torch.cuda.is_available(),
        ),
        train_dataset=[tokenizer(f"{a} + {b} = {a + b}") for a in range(5) for b in range(5)],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
