"""Keeps a user's function from changing the run's own data."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from transformers import TrainerState


def own_copy(value: Any) -> Any:
    """Copies data, which a function may change in place, but not a client or a sandbox in a row."""
    if type(value) in (int, float, str):  # A batch's token ids are most of what passes here.
        return value
    if type(value) is dict:
        return {key: own_copy(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if isinstance(value, TrainerState):  # A deep copy of its history would grow with the run.
        return replace(value, log_history=list(value.log_history))
    is_data = isinstance(value, dict | list | set | bytearray | np.ndarray | Tensor)
    return copy.deepcopy(value) if is_data else value
