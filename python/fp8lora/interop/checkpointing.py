"""Hands a layer's gradient checkpointing over to its `forward`.

A plan recomputes itself, keeping a few small results, and for far less of the host's time than
torch's general mechanism takes. Whether a call runs on a plan is known only inside `forward`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Checkpoint = Callable[..., Tensor]  # checkpoint(function, *tensors)

CHECKPOINT = "fp8lora_checkpoint"  # the keyword under which `forward` gets one
KEEPS_COSTLY = "fp8lora_keeps_costly"  # another, from the model's caller: see `Tape.keeps_costly`
_ATTRIBUTE = "_gradient_checkpointing_func"


class DefersCheckpointing:
    """A mixin for transformers' `GradientCheckpointingLayer`."""

    @property
    def _gradient_checkpointing_func(self) -> Checkpoint:
        if _ATTRIBUTE not in self.__dict__:
            raise AttributeError(_ATTRIBUTE)
        chosen = self.__dict__[_ATTRIBUTE]
        if torch.compiler.is_compiling() or "forward" in self.__dict__ or not _is_plain(chosen):
            return chosen
        return lambda forward, *args: forward(*args, **{CHECKPOINT: chosen})

    @_gradient_checkpointing_func.setter
    def _gradient_checkpointing_func(self, chosen: Checkpoint) -> None:
        self.__dict__[_ATTRIBUTE] = chosen


def _is_plain(chosen: Any) -> bool:
    """Offloading, selective recomputation and the like stay with whoever asked for them."""
    is_torchs = isinstance(chosen, partial) and chosen.func is checkpoint
    return is_torchs and chosen.keywords.keys() <= {"use_reentrant"}
