"""A hand-written loop with plain PEFT: python plain_peft.py MODEL OUTPUT_DIR [ADAPTER]"""

import sys

import peft
import torch
from transformers import AutoTokenizer

import fp8lora


def main(name, output_dir, adapter=None, steps=20):
    model = fp8lora.from_pretrained(name)
    if adapter is None:
        config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    else:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)

    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(["3 + 4 = 7", "2 + 6 = 8"], return_tensors="pt").to(model.device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    model.train()
    for step in range(steps):
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
    model.save_pretrained(output_dir)


if __name__ == "__main__":
    main(*sys.argv[1:])
