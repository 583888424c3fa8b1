"""Reads bf16 and FP8 checkpoints, and writes merged or quantized ones."""

from fp8lora.checkpoint.adapter import from_adapter
from fp8lora.checkpoint.convert import export_checkpoint, quantize_checkpoint
from fp8lora.checkpoint.load import from_pretrained
from fp8lora.checkpoint.report import ExportReport
from fp8lora.checkpoint.save import save_merged
from fp8lora.checkpoint.source import CheckpointError

__all__ = [
    "CheckpointError",
    "ExportReport",
    "export_checkpoint",
    "from_adapter",
    "from_pretrained",
    "quantize_checkpoint",
    "save_merged",
]
