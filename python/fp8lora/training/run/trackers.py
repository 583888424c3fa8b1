"""A run in Weights & Biases, which a resumed run continues."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fp8lora.guards.disk import writing
from fp8lora.training.config import TrainingConfig

ID_FILE = "wandb_run_id"


class WandbRun:
    def __init__(self, folder: Path, args: TrainingConfig, *, resumes: bool) -> None:
        import wandb

        path, self._table = folder / ID_FILE, wandb.Table
        known = path.read_text(errors="replace").strip() if resumes and path.exists() else ""
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "fp8lora"),
            name=args.run_name,
            dir=str(folder),
            config=asdict(args),
            id=known or None,
            resume="allow" if known else None,
        )
        with writing(path):
            path.write_text(self._run.id)
        # W&B's own step cannot go back, as a run does that resumes from before its last report.
        self._run.define_metric("*", step_metric="step")

    def log(
        self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]
    ) -> None:
        record: dict[str, Any] = {**metrics, "step": step}
        if samples:
            columns = list(dict.fromkeys(name for sample in samples for name in sample))
            cells = [[_cell(sample.get(name)) for name in columns] for sample in samples]
            record["completions"] = self._table(columns, cells, allow_mixed_types=True)
        self._run.log(record)

    def finish(self) -> None:
        self._run.finish()


def _cell(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
