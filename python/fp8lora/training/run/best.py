"""Which evaluation of a run was the best. The metrics file remembers it across a resume."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerState

from fp8lora.training.config import TrainingConfig
from fp8lora.training.run.checkpoints import checkpoint_path, list_checkpoints
from fp8lora.training.run.reports import METRICS_FILE, read_records
from fp8lora.training.world import World


class Best:
    """Keeps `state.best_metric`, `best_global_step` and `best_model_checkpoint`."""

    def __init__(
        self, args: TrainingConfig, state: TrainerState, *, has_held_out_rows: bool
    ) -> None:
        name = args.metric_for_best_model
        if name and not has_held_out_rows:
            raise ValueError(
                "metric_for_best_model and keeping the best model need an eval_dataset"
            )
        self._name = name and f"eval_{name.removeprefix('eval_')}"
        self._sign = 1 if args.greater_is_better else -1
        self._saves, self._state = args.saves_checkpoints, state

    def check(self, metrics: Mapping[str, Any]) -> None:
        if self._name and metrics and self._name not in metrics:
            raise ValueError(
                f"metric_for_best_model is {self._name}, and evaluation gives {sorted(metrics)}"
            )

    def offer(self, folder: Path, step: int, metrics: Mapping[str, Any]) -> bool:
        """Whether these are the best so far."""
        value, state = metrics.get(self._name or ""), self._state
        if not isinstance(value, int | float) or math.isnan(value):
            return False
        if state.best_metric is not None and self._sign * value <= self._sign * state.best_metric:
            return False
        state.best_metric, state.best_global_step = value, step
        state.best_model_checkpoint = str(checkpoint_path(folder, step)) if self._saves else None
        return True

    def recall(self, folder: Path, world: World) -> None:
        """Finds the best among those steps of a resumed run that could still be loaded."""
        found = []
        if world.is_main and self._name and (folder / METRICS_FILE).exists():
            kept, records = list_checkpoints(folder), read_records(folder / METRICS_FILE)
            found = [line for line in records if checkpoint_path(folder, line["step"]) in kept]
        for record in world.gather(found)[0]:
            self.offer(folder, record["step"], record)
