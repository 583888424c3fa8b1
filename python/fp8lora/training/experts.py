"""What training a model with experts adds: a balancing loss, and adapters that can be large."""

import logging
from typing import Any

from fp8lora.interop.experts import expert_wrappers

logger = logging.getLogger(__name__)

_OPTIMIZER_BYTES = 3 * 4  # an fp32 gradient, and AdamW's two moments


def balancing_weight(model: Any, chosen: float | None) -> float:
    """`chosen`, or else the model's own, if its config asks for the loss as transformers has it."""
    config = model.config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        if chosen:
            raise ValueError(
                f"router_aux_loss_coef is {chosen}, but {type(model).__name__} has no routers to "
                "balance"
            )
        return 0.0
    if chosen is not None:
        return chosen
    own = getattr(config, "router_aux_loss_coef", None) or 0.0
    if own and not config.output_router_logits:
        logger.warning(
            "Training with no balancing loss for the routers. To add the model's, set "
            "router_aux_loss_coef=%g; to silence this, 0.",
            own,
        )
        return 0.0
    return own


def announce_expert_adapters(model: Any) -> None:
    parts = {part for layer in expert_wrappers(model) for part in layer.parameters()}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if on_experts := sum(weight.numel() for weight in trained if weight in parts):
        masters = sum(4 * weight.numel() for weight in trained if weight.itemsize < 4)
        count = sum(weight.numel() for weight in trained)
        logger.warning(
            "The adapter has %s parameters, %.0f%% of them on experts. It takes %s, and its "
            "gradients and optimizer take %s more. A lower rank on the experts saves most of that.",
            f"{count:,}",
            100 * on_experts / count,
            _size(sum(weight.nbytes for weight in trained)),
            _size(masters + _OPTIMIZER_BYTES * count),
        )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
