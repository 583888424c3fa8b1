"""Turns off what a transformers model must not do once it is FP8."""

import logging
from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

logger = logging.getLogger(__name__)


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


def remove_hub_kernels(model: Any) -> None:
    """Newer transformers puts kernels from the Hub into every model that it loads.

    They would keep the layers unfused, and `train()` would undo our last norm's forward.
    """
    if not (model.use_kernels and hasattr(model, "reset_kernels")):
        return
    if any("_kernel_repo" in vars(module) for module in model.modules()):
        logger.warning(
            "fp8lora's fused layers replace the Hub kernels in this %s. "
            "Load it with use_kernels=False to skip their download.",
            type(model).__name__,
        )
    model.reset_kernels()
