"""LoRA and GRPO fine-tuning over a frozen FP8 base."""
