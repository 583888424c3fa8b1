"""A model's drafter, which outlasts its samplers, and the file that keeps it beside an adapter."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fp8lora.checkpoint.origin import origin_of
from fp8lora.guards.terminal import printable
from fp8lora.rollout.drafting import mtp
from fp8lora.rollout.drafting.drafter import Drafter
from fp8lora.rollout.drafting.shape import Heads, shape_of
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
    return (folder is not None and (folder / DRAFTER_FILE).exists()) or mtp.has_whole_layer(model)


def drafter_for(model: Any, policy: Model, heads: Heads, after_head: Head) -> Drafter:
    """The one that the model has had, that beside its adapter, its checkpoint's, or a new one."""
    drafter = _drafters.get(model)
    if drafter is None or drafter.head.data_ptr() != policy.head.data_ptr():
        drafter = _drafters[model] = Drafter(policy, shape_of(model, heads), after_head)
        _inherit(drafter, model)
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


def _inherit(drafter: Drafter, model: Any) -> None:
    try:
        if tensors := mtp.read_layer(model):
            _take(drafter, drafter.state_dict() | tensors)
            drafter.inherited = frozenset(tensors)
    except (OSError, ValueError, SafetensorError) as error:
        _warn("The checkpoint's draft layer", error)


def _load(drafter: Drafter, path: Path) -> None:
    if not path.exists():
        return
    try:
        _take(drafter, load_file(path))
    except (OSError, ValueError, SafetensorError) as error:
        _warn(str(path), error)


def _take(drafter: Drafter, tensors: dict[str, Tensor]) -> None:
    if _shapes(tensors) != _shapes(drafter.state_dict()):
        raise ValueError("it is another model's")
    if not all(tensor.float().isfinite().all() for tensor in tensors.values()):
        raise ValueError("it has values that are not finite")
    drafter.load_state_dict(tensors)
    drafter.refresh()


def _warn(source: str, error: Exception) -> None:
    problem = printable(f"{source} is unusable ({error})")
    logger.warning("%s. The drafter starts without it, which costs only speed.", problem)


def _shapes(tensors: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
