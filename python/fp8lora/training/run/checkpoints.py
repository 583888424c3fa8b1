"""Training checkpoints: JSON and safetensors, whole or absent. docs/runs.md has the format."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fp8lora.checkpoint.writer import write_json
from fp8lora.guards.checksums import CHECKSUM_FILE, DamageError, verify_checksums, write_checksums
from fp8lora.guards.disk import flush, flush_tree, writing

FORMAT_VERSION = 2
STATE_FILE = "training_state.json"
TENSOR_FILE = "training_state.safetensors"
SCRATCH_PREFIX = ".fp8lora-partial-"
ROLLING_PREFIX = "rolling-"


@dataclass(frozen=True)
class TrainingState:
    step: int
    identity: dict[str, Any]  # What must be equal for a run to be this one's continuation.
    settings: dict[str, Any]
    format_version: int = FORMAT_VERSION
    # For each rank, the places in its order of rows that later ones have overtaken.
    postponed: list[list[int]] = field(default_factory=list)
    # For each rank, how many groups were sampled and not trained.
    replaced: list[int] = field(default_factory=list)


def checkpoint_path(run: Path, step: int, *, rolling: bool = False) -> Path:
    return run / f"{ROLLING_PREFIX if rolling else ''}checkpoint-{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def is_rolling(checkpoint: Path) -> bool:
    return checkpoint.name.startswith(ROLLING_PREFIX)


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first. Other trainers name their folders the same way, and those are not ours."""
    folders = {path.parent for path in run.glob("*checkpoint-*/training_state.*")}
    ours = (f for f in folders if re.fullmatch(rf"({ROLLING_PREFIX})?checkpoint-\d+", f.name))
    return sorted(ours, key=lambda folder: (step_of(folder), not is_rolling(folder)))


def write_checkpoint(
    path: Path,
    state: TrainingState,
    tensors: dict[str, Tensor],
    write_adapter: Callable[[Path], None],
    write_extras: Callable[[Path], None],
) -> None:
    """A run can do without the extras, so no checksum covers them."""
    with scratch_folder(path.parent) as scratch:
        write_adapter(scratch)
        save_file({name: t.contiguous() for name, t in tensors.items()}, scratch / TENSOR_FILE)
        write_json(scratch / STATE_FILE, {"format_version": state.format_version, **asdict(state)})
        write_checksums(scratch)
        write_extras(scratch)
        flush_tree(scratch)
        scratch.rename(path)
    flush(path.parent)


def prune(run: Path, keep: int | None, best: int | None) -> None:
    """Leaves the last `keep` checkpoints, that of step `best`, and a rolling one after them all."""
    *earlier, _ = every = list_checkpoints(run)
    lasting = [path for path in every if not is_rolling(path)]
    surplus = [path for path in lasting[:-keep] if step_of(path) != best] if keep else []
    for path in (*filter(is_rolling, earlier), *surplus):
        discard(path)


def discard(checkpoint: Path) -> None:
    """Renames it first, so that a kill cannot leave half of it under a checkpoint's name."""
    with scratch_folder(checkpoint.parent) as scratch:
        checkpoint.rename(scratch / checkpoint.name)


def read_state(checkpoint: Path) -> TrainingState:
    path = checkpoint / STATE_FILE
    if not path.is_file():
        if (checkpoint / TENSOR_FILE).is_file():
            raise DamageError(f"{path} is missing")
        raise ValueError(f"{checkpoint} is not an fp8lora checkpoint: it has no {STATE_FILE}")
    try:
        document = json.loads(path.read_bytes())
        version = document["format_version"]
        if version in (1, FORMAT_VERSION):
            identity, settings = dict(document["identity"]), dict(document["settings"])
            if "training_data" in identity:  # Version 1 knew the rows only by their tokens.
                settings["training_tokens"] = identity.pop("training_data")
            postponed = [list(map(int, places)) for places in document.get("postponed", [])]
            step, replaced = int(document["step"]), list(map(int, document.get("replaced", [])))
            return TrainingState(step, identity, settings, version, postponed, replaced)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(f"{path} is damaged: {error!r:.200}") from None
    raise ValueError(
        f"{checkpoint} has format version {version!r}, and this fp8lora reads up to version "
        f"{FORMAT_VERSION}. Upgrade fp8lora to resume from it"
    )


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with the checkpoint, if anything. It reads all of it."""
    try:
        if read_state(checkpoint).format_version == 1:  # With no checksums, only a cut shows.
            safe_open(checkpoint / TENSOR_FILE, framework="pt")
        elif not verify_checksums(checkpoint) >= {STATE_FILE, TENSOR_FILE}:
            return f"{checkpoint / CHECKSUM_FILE} is damaged"
    except DamageError as error:
        return str(error)
    except (SafetensorError, FileNotFoundError) as error:
        return f"{checkpoint / TENSOR_FILE} is damaged: {error}"
    return None


def read_tensors(
    checkpoint: Path, shapes: Mapping[str, torch.Size], idle: tuple[str, ...]
) -> dict[str, Tensor]:
    """The checkpoint's tensors, which must be those of `shapes`, and any inside `idle` modules."""
    tensors = load_file(checkpoint / TENSOR_FILE)
    needed = {name for name in tensors if not name.partition("/")[2].startswith(idle)}
    for name in sorted(needed | shapes.keys()):
        stored = list(tensors[name].shape) if name in tensors else "absent"
        wanted = list(shapes[name]) if name in shapes else "absent"
        if stored != wanted:
            raise ValueError(
                f"{checkpoint} is of another model or adapter: {name} is {stored} there, "
                f"and {wanted} here"
            )
    return tensors


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder on `parent`'s file system, from which a rename is atomic."""
    scratch = parent / f"{SCRATCH_PREFIX}{os.urandom(4).hex()}"
    scratch.mkdir(parents=True)  # The run's folder may have been removed meanwhile.
    try:
        with writing(parent):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
