"""Where a run starts, and whether a checkpoint is one of this run's."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fp8lora.rewards.identity import are_unchanged
from fp8lora.training.run import run_folder
from fp8lora.training.run.checkpoints import TrainingState
from fp8lora.training.run.run_folder import Resume
from fp8lora.training.world import World

logger = logging.getLogger(__name__)

_CHANGE_NO_RESULT = ("output_dir", "gradient_checkpointing", "pass_reward")


def open_run(
    folder: Path | None, kind: str, resume: Resume, world: World, stack: ExitStack
) -> tuple[Path, Path | None]:
    """The run's folder and the checkpoint to start from, as the main rank finds them.

    That rank owns the folder until `stack` closes.
    """
    found: Any = None
    if world.is_main:
        folder = folder or run_folder.default_folder(kind, resume=resume is True)
        try:
            run_folder.possible_starts(folder, resume)  # Refuse before leaving a lock file.
            stack.enter_context(run_folder.owning(folder))
            found = folder, run_folder.find_start(folder, resume)
        except (OSError, ValueError) as error:
            found = error
    found = world.gather(found)[0]
    if isinstance(found, Exception):
        raise found
    folder, start = found
    if resume and not start:
        logger.warning("%s has no checkpoint yet: starting from step 0.", folder)
    return found


def check_resumable(
    checkpoint: Path, stored: TrainingState, identity: dict[str, Any], last_step: int, ranks: int
) -> None:
    for name, value in identity.items():
        if (was := stored.identity.get(name, value)) == value:
            continue
        difference = f"its {name} was {was!r}, and is now {value!r}"
        if name == "training_rows":
            difference = "the rows differ from those it was trained on, in content or in order"
        raise ValueError(
            f"cannot resume from {checkpoint}: {difference}. Restore that, or start a new run "
            "from its adapter"
        )
    if stored.step > last_step:
        raise ValueError(f"{checkpoint} is already past the last step, {last_step}")
    if any([*stored.postponed, *stored.replaced]) and len(stored.postponed) != ranks:
        raise ValueError(
            f"{checkpoint} has unfinished groups of {len(stored.postponed)} processes, or replaced "
            "ones: resume it with as many"
        )


def warn_of_changes(stored: TrainingState, settings: dict[str, Any]) -> None:
    # Through JSON, as the stored ones went: a tuple is then a list, and a date is text.
    for name, value in json.loads(json.dumps(settings, default=str)).items():
        if name in _CHANGE_NO_RESULT or (was := stored.settings.get(name, value)) == value:
            continue
        if name == "reward_funcs" and are_unchanged(was, value):
            continue
        if name != "training_tokens":
            logger.warning("Resuming with %s changed from %r to %r.", name, was, value)
        elif "training_rows" in stored.identity:
            logger.warning(
                "The same rows now give other tokens, as when a template has a date, or teach "
                "other ones."
            )
        else:
            logger.warning(
                "The training tokens differ from the checkpoint's, whose format version "
                "cannot tell if the rows changed or only how they are written out."
            )
