"""Supervised fine-tuning on text, prompt/completion or chat rows."""

from fp8lora.sft.config import SFTConfig
from fp8lora.sft.trainer import SFTTrainer

__all__ = ["SFTConfig", "SFTTrainer"]
