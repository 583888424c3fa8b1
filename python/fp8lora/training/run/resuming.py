"""Whether a checkpoint is one of this run's, and what has changed since."""

import json
import logging
from pathlib import Path
from typing import Any

from fp8lora.rewards.identity import are_unchanged
from fp8lora.training.run.checkpoints import TrainingState

logger = logging.getLogger(__name__)

_NEUTRAL = ("output_dir", "gradient_checkpointing", "pass_reward", "speculation", "ddp_timeout")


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
        if name in _NEUTRAL or (was := stored.settings.get(name, value)) == value:
            continue
        if name == "reward_funcs" and are_unchanged(was, value):
            continue
        if name != "training_tokens":
            logger.warning("Resuming with %s changed from %r to %r.", name, was, value)
        else:  # Format version 1 cannot tell whether the rows themselves changed.
            logger.warning("The rows now give or teach other tokens, as with a template's date.")
