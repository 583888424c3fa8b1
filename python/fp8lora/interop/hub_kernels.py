"""Newer transformers puts kernels from the Hub into every model that it loads."""

import logging
from typing import Any

logger = logging.getLogger(__name__)


def remove_hub_kernels(model: Any) -> None:
    """They would keep the layers unfused, and `train()` would undo our last norm's forward."""
    if not (model.use_kernels and hasattr(model, "reset_kernels")):
        return
    if any("_kernel_repo" in vars(module) for module in model.modules()):
        logger.warning(
            "fp8lora's fused layers replace the Hub kernels in this %s. "
            "Load it with use_kernels=False to skip their download.",
            type(model).__name__,
        )
    model.reset_kernels()
