"""What the GRPO and SFT trainers share: the loop, batching, checkpoints and reports. Internal."""
