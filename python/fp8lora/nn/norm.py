"""A model's last norm, on the layers' kernel: torch adds in an order that depends on the batch."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8lora.runtime.parts import Norm


def is_frozen_norm(module: Any) -> bool:
    return type(module.weight) is nn.Parameter and not module.weight.requires_grad


def final_norm_forward(module: Any, hidden_states: Tensor, offset: float = 0.0) -> Tensor:
    """Stands in for the stock norm's `forward`."""
    x, weight = hidden_states, module.weight
    fits = type(x) is Tensor and x.shape[-1:] == weight.shape and x.dim() > 1
    fits = fits and x.dtype == weight.dtype == torch.bfloat16 and x.device == weight.device
    if torch.compiler.is_compiling() or not (fits and is_frozen_norm(module)):
        return type(module).forward(module, x)
    return Norm.of(module, offset)(x.flatten(0, -2)).view_as(x)
