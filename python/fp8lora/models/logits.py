"""What a model does to its head's output. Knowing it, a loss can take the logits in chunks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class LogitTransform(NamedTuple):
    divisor: float = 1.0
    cap: float | None = None  # a soft one, after dividing

    def __call__(self, logits: Tensor) -> Tensor:
        if self.divisor != 1:
            logits = logits / self.divisor
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


@torch.no_grad()
def find_transform(model: Any) -> LogitTransform | None:
    """Tries what the config suggests against the model's own forward.

    None if that does anything else, before its head or after it.
    """
    head, seen = model.get_output_embeddings(), {}
    if head is None or model.base_model is model:
        return None

    def record_hidden(module: nn.Module, inputs: Any, output: Any) -> None:
        seen["hidden"] = output[0].clone()

    def substitute_logits(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        # Real logits may be too small for a cap to show, and fp32 keeps rounding from hiding one.
        ramp = torch.linspace(-96, 96, output.numel(), device=output.device)
        seen["head_input"], seen["logits"] = inputs[0], ramp.view(output.shape)
        return seen["logits"].clone()

    with (
        model.base_model.register_forward_hook(record_hidden),
        head.register_forward_hook(substitute_logits),
    ):
        ids = torch.arange(2, device=model.device)[None]
        logits = model(input_ids=ids, use_cache=False).logits.float()
    if len(seen) < 3 or not torch.equal(seen["hidden"].float(), seen["head_input"].float()):
        return None
    for transform in (LogitTransform(), _suggested_by(model.config.get_text_config())):
        expected = transform(seen["logits"])
        if expected.shape == logits.shape and torch.allclose(expected, logits):
            return transform
    return None


def _suggested_by(config: Any) -> LogitTransform:
    divisor, factor = (getattr(config, key, None) or 1 for key in ("logits_scaling", "logit_scale"))
    return LogitTransform(divisor / factor, getattr(config, "final_logit_softcapping", None))
