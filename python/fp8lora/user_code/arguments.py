"""What a user's function is given: the keywords that it takes, and copies of the run's data."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from transformers import TrainerState


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Everything for a function with `**kwargs`; otherwise only what it names."""
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def seed_if_named(function: Callable[..., Any], seed: int) -> dict[str, int]:
    """It has 31 bits, which any library's generator takes."""
    return {"seed": seed % 2**31} if "seed" in inspect.signature(function).parameters else {}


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
