"""Stops transformers' `save_pretrained` on an FP8 model, before it has written anything."""

from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer


class _FrozenFP8(HfQuantizer):
    """transformers asks a model's quantizer whether it may be saved, trained or compiled."""

    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return False


def guard_save_pretrained(model: nn.Module) -> None:
    """Adapters can still be saved; for the whole model, the error points to `save_merged`."""
    if isinstance(model, PreTrainedModel):
        # The method's name is the only part of transformers' message that is ours to word.
        method = "fp8lora (call fp8lora.save_merged(model, path) to write it)"
        quantizer: Any = _FrozenFP8(SimpleNamespace(quant_method=method))
        model.hf_quantizer = quantizer
