"""A model's drafter, which outlasts its samplers, and the file that keeps it beside an adapter."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from fp8lora.checkpoint.origin import origin_of
from fp8lora.guards.terminal import printable
from fp8lora.rollout.drafting.drafter import Drafter, Heads
from fp8lora.runtime.model import Model
from fp8lora.runtime.scoring.logits import Head

logger = logging.getLogger(__name__)

DRAFTER_FILE = "drafter.safetensors"

# Kept outside the transformers model, whose parameters and saved files must not gain any.
_drafters: WeakKeyDictionary[nn.Module, Drafter] = WeakKeyDictionary()
_pupils: WeakSet[nn.Module] = WeakSet()


def expect_lessons(model: Any) -> None:
    """Says that a run will teach the model's drafter."""
    _pupils.add(model)


def can_guess(model: Any) -> bool:
    """Whether the model has a drafter that has learned anything, or is to."""
    if model in _pupils or (model in _drafters and _drafters[model].learned_tokens):
        return True
    folder = origin_of(model).adapter_folder
    return folder is not None and (folder / DRAFTER_FILE).exists()


def drafter_for(model: Any, policy: Model, heads: Heads, after_head: Head) -> Drafter:
    """The one that the model has had, or else that beside its adapter, or else a new one."""
    drafter = _drafters.get(model)
    if drafter is None or drafter.head.data_ptr() != policy.head.data_ptr():
        drafter = _drafters[model] = Drafter(policy, heads, after_head)
        if folder := origin_of(model).adapter_folder:
            _load(drafter, folder / DRAFTER_FILE)
    return drafter


def take_drafter_from(folder: Path, model: Any) -> None:
    """Now, or when a sampler first asks for one."""
    if not (folder / DRAFTER_FILE).exists():
        return
    model.fp8lora_origin = replace(origin_of(model), adapter_folder=folder)
    if (drafter := _drafters.get(model)) is not None:
        _load(drafter, folder / DRAFTER_FILE)


def save_drafter(model: Any, folder: Path) -> None:
    """If it has learned anything. A failure must not cost what else is being saved."""
    if (drafter := _drafters.get(model)) is None or not drafter.learned_tokens:
        return
    try:
        save_file(drafter.state_dict(), folder / DRAFTER_FILE)
    except (OSError, SafetensorError) as error:
        (folder / DRAFTER_FILE).unlink(missing_ok=True)
        logger.warning("The drafter was not saved, which costs only speed: %s.", printable(error))


def _load(drafter: Drafter, path: Path) -> None:
    if not path.exists():
        return
    try:
        tensors = load_file(path)
        if _shapes(tensors) != _shapes(drafter.state_dict()):
            raise ValueError("it is another model's")
        if not all(tensor.float().isfinite().all() for tensor in tensors.values()):
            raise ValueError("it has values that are not finite")
    except (OSError, ValueError, SafetensorError) as error:
        problem = printable(f"{path} is unusable ({error})")
        logger.warning("%s. The drafter starts anew, which costs only speed.", problem)
        return
    drafter.load_state_dict(tensors)
    drafter.refresh()


def _shapes(tensors: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
