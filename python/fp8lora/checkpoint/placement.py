"""What of a model goes to its device."""

from typing import Any

import torch
from torch import nn


def host_tables(model: Any) -> list[nn.Embedding]:
    """Those that can outweigh the model, as Qwen4's n-grams do. It reads them wherever they are."""
    endings = tuple(getattr(model, "_no_placement_params", None) or ())
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and f"{name}.weight".endswith(endings)
    ]


def place(model: nn.Module, device: torch.device) -> None:
    """`model.to(device)`, but its `host_tables` stay frozen in host memory."""
    weights = {table: table.weight for table in host_tables(model)}
    for table in weights:
        del table.weight
    model.to(device)
    for table, weight in weights.items():
        table.weight = weight.requires_grad_(False)
