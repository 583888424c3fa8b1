"""What stays in memory for a whole run, and the refusal of a run that cannot even hold that."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
from peft import PeftModel

from fp8lora.guards.terminal import size_text
from fp8lora.memory.outline import Outline
from fp8lora.tensor import FP8Tensor
from fp8lora.training.optimizer import gradient_bytes, state_bytes
from fp8lora.training.world import World


class Resident(NamedTuple):
    """Bytes on one rank. All four are held at once, as the optimizer steps."""

    weights: int
    adapter: int
    optimizer: int  # with GRPO's copy of the adapter, if `beta` needs one
    gradients: int


def resident(outline: Outline, args: Any, gpus: int) -> Resident:
    """`args` is a trainer's config."""
    weights = list(outline.model.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    adapter = sum(w.nbytes for w in trained) if isinstance(outline.model, PeftModel) else 0
    optimizer = state_bytes(trained) + (adapter if getattr(args, "beta", 0) else 0)
    sums = sum(map(outline.bytes_of, weights)) - adapter, adapter, optimizer
    slices = gpus if getattr(args, "fsdp", False) else 1
    return Resident(*(total // slices for total in (*sums, gradient_bytes(trained))))


def floor(outline: Outline, args: Any, gpus: int, device: torch.device) -> int:
    """Bytes that a rank is certain to hold at once, whatever the files and the rows."""
    whole = resident(outline, args, gpus)
    frozen = [weight for weight in outline.model.parameters() if not weight.requires_grad]
    if device.type == "cpu":  # What is not converted can stay in its file.
        is_converted = not outline.is_stored_as_fp8
        doubtful = sum(
            outline.bytes_of(w) for w in frozen if not (is_converted and isinstance(w, FP8Tensor))
        )
    elif outline.is_stored_as_fp8:  # Its producer may have quantized more, with fewer scales.
        parts = ((w, outline.ranks if w in outline.cuts else 1) for w in frozen)
        doubtful = sum(outline.bytes_of(w) - w.numel() // ranks for w, ranks in parts)
    else:
        doubtful = 0
    return sum(whole) - doubtful // (gpus if getattr(args, "fsdp", False) else 1)


def capacity(device: torch.device) -> int | None:
    """The most that this process could have, were it alone. None if that is not known."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * torch.cuda.get_per_process_memory_fraction(device))
    if device.type == "cpu" and sys.platform == "linux":  # Other systems add swap as they go.
        return psutil.virtual_memory().total + psutil.swap_memory().total
    return None


def refuse_if_hopeless(
    make_outline: Callable[[], Outline], args: Any, device: torch.device
) -> None:
    gpus = World.join(args.ddp_timeout).processes
    try:
        with warnings.catch_warnings(action="ignore"):  # Loading will give them.
            needed = floor(make_outline(), args, gpus, device)
    except Exception:  # A config that says too little is no reason. Loading reports a bad one.
        return
    if needed > (room := capacity(device) or needed):
        raise ValueError(
            f"this run's weights, gradients and optimizer take at least {size_text(needed)} in "
            f"each process, and {device} has {size_text(room)}. Train a smaller adapter or model, "
            "or split it with --tensor-parallel-size or --fsdp: `fp8lora doctor`, with the same "
            "flags, says what would fit"
        )
