"""Which device is this process's, and what of a model goes there."""

import os
from typing import Any

import torch
from torch import nn


def local_rank() -> int:
    """Among the processes on this machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def own_gpu() -> torch.device | None:
    """The current GPU. Under torchrun that becomes this rank's, unless the script chose another.

    Ranks that see fewer GPUs than there are of them, as one each under Slurm, take them in turn.
    """
    if not torch.cuda.is_available():
        return None
    if local_rank() > 0 and torch.cuda.current_device() == 0:
        torch.cuda.set_device(local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def resolve_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict):
        devices = set(device_map.values())
        if len(devices) != 1 or "disk" in devices:
            raise ValueError(
                f"device_map must name one device, got {device_map}; FSDP2 can use several"
            )
        (device_map,) = devices
    if device_map in (None, "auto", "balanced", "sequential"):
        return own_gpu() or torch.device("cpu")
    device = torch.device(device_map)
    return (own_gpu() or device) if device == torch.device("cuda") else device


def usable_device(flag: str | None) -> torch.device:
    try:
        return torch.empty(0, device=resolve_device(flag)).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {flag} cannot be used: {error}") from error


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
