"""A run's folder. One run owns it, and what an earlier run left there is never replaced."""

import itertools
import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fp8lora.guards.terminal import printable
from fp8lora.training.run.checkpoints import (
    ROLLING_PREFIX,
    SCRATCH_PREFIX,
    discard,
    find_damage,
    is_rolling,
    list_checkpoints,
    step_of,
)
from fp8lora.training.run.reports import METRICS_FILE
from fp8lora.training.world import World

logger = logging.getLogger(__name__)

Resume = bool | str | os.PathLike[str] | None

_MODELS = ("adapter_*.json", "adapter_model.*", "config.json", "*.safetensors")


def default_folder(kind: str, *, resume: bool) -> Path:
    """The first unused of outputs/KIND, outputs/KIND-2...; or the last used, to resume it."""
    last = Path("outputs", kind)
    for number in itertools.count(2):
        following = Path("outputs", f"{kind}-{number}")
        if not _results(last) or (resume and not _results(following)):
            break
        last = following
    return last.absolute()


def open_run(
    folder: Path | None, kind: str, resume: Resume, world: World, stack: ExitStack
) -> tuple[Path, Path | None]:
    """The run's folder and the checkpoint to start from, as the main rank finds them.

    That rank keeps other runs out until `stack` closes.
    """
    found: Any = None
    if world.is_main:
        folder = folder or default_folder(kind, resume=resume is True)
        try:
            possible_starts(folder, resume)  # Refuse before leaving a lock file.
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".fp8lora-lock", blocking=False))
            for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):  # A killed run was writing these.
                shutil.rmtree(scratch)
            found = folder, _find_start(folder, resume)
        except Timeout:
            found = FileExistsError(f"another run is writing to {folder} right now")
        except (OSError, ValueError) as error:
            found = error
    found = world.gather(found)[0]
    if isinstance(found, Exception):
        raise found
    if resume and not found[1]:
        logger.warning("%s has no checkpoint yet: starting from step 0.", found[0])
    return found


def _find_start(folder: Path, resume: Resume) -> Path | None:
    """The intact checkpoint to continue from, or None to start at step 0. Changes nothing."""
    candidates, damage = possible_starts(folder, resume), []
    for checkpoint in candidates:
        if problem := find_damage(checkpoint):
            damage.append(problem)
            continue
        if damage:
            logger.warning("%s", printable(f"{'. '.join(damage)}. Resuming from {checkpoint}."))
        return checkpoint
    if not candidates:
        return None
    run = list_checkpoints(candidates[0].parent)
    earlier = run[: run.index(candidates[-1])] if candidates[-1] in run else []
    intact = next((path for path in reversed(earlier) if not find_damage(path)), None)
    advice = f"Resume from {intact}, which is intact" if intact else "No earlier one is intact"
    raise ValueError(f"{'. '.join(damage)}. {advice}")


def set_aside_after(folder: Path, step: int) -> None:
    """Frees the names that `open_run` passed over: of damaged checkpoints, or a rolling one."""
    for path in list_checkpoints(folder):
        if step_of(path) <= step:
            continue
        if is_rolling(path) and not find_damage(path):
            discard(path)
        else:
            path.rename(folder / f"damaged-{path.name}-{os.urandom(2).hex()}")


def possible_starts(folder: Path, resume: Resume) -> list[Path]:
    """The checkpoints to try, latest first. Refuses a folder that this run must not write to."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"the output folder {folder} is a file")
    results, checkpoints = _results(folder), list_checkpoints(folder)[::-1]
    if resume is True and checkpoints:
        return checkpoints
    if resume is True and all(path.name == METRICS_FILE for path in results):
        return []  # Stopped before its first checkpoint.
    start = Path(os.path.expanduser(resume)) if isinstance(resume, str | os.PathLike) else None
    if start and not start.is_dir():
        raise FileNotFoundError(f"there is no checkpoint {start}")
    starts = (list_checkpoints(start)[::-1] or [start]) if start else []
    if not results:
        return starts
    for checkpoint in checkpoints if starts else []:
        if starts[0].samefile(checkpoint):
            return starts
        if not (is_rolling(checkpoint) or find_damage(checkpoint)):
            break
    if resume is True:
        problem = f"has {results[0].name} but no checkpoint to resume from. Choose"
    elif start:
        problem = f"holds a run that does not end at {start}. To branch from there, choose"
    else:
        problem = (
            f"already holds a run ({results[0].name}). Continue it with --resume "
            "(resume_from_checkpoint=True), or choose"
        )
    raise FileExistsError(f"{folder} {problem} another output folder")


def check_not_a_run(folder: Path) -> None:
    if (folder / METRICS_FILE).exists():
        raise FileExistsError(f"{folder} holds the result of another run: choose another folder")


def _results(folder: Path) -> list[Path]:
    patterns = (METRICS_FILE, "checkpoint-*", f"{ROLLING_PREFIX}checkpoint-*", *_MODELS)
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]
