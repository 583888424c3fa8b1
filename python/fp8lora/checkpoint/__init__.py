"""Reads bf16 and FP8 checkpoints, and writes merged or quantized ones."""

from .adapter import from_adapter
from .convert import export_checkpoint, quantize_checkpoint
from .load import from_pretrained
from .report import ExportReport
from .save import save_merged
from .source import CheckpointError

__all__ = [
    "CheckpointError",
    "ExportReport",
    "export_checkpoint",
    "from_adapter",
    "from_pretrained",
    "quantize_checkpoint",
    "save_merged",
]
