"""`report_to`: a callback for each tracker.

They are transformers' own, but for TensorBoard and W&B: its two would not continue a resumed run.
"""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from fp8lora.guards.disk import writing

WANDB_ID_FILE = "wandb_run_id"


class TensorBoard(TrainerCallback):
    writer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = Path(args.output_dir, "tensorboard")
        self.writer = SummaryWriter(str(folder), purge_step=state.global_step + 1)

    def on_log(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        for name, value in context["logs"].items():
            self.writer.add_scalar(name, value, state.global_step)
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()


class WeightsAndBiases(TrainerCallback):
    run: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        import wandb

        path = Path(args.output_dir, WANDB_ID_FILE)
        resumes = state.global_step and path.exists()
        known = path.read_text(errors="replace").strip() if resumes else ""
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "fp8lora"),
            name=args.run_name,
            dir=args.output_dir,
            config=args.to_dict(),
            id=known or None,
            resume="allow" if known else None,
        )
        with writing(path):
            path.write_text(self.run.id)
        # W&B's own step cannot go back, as a run does that resumes from before its last report.
        self.run.define_metric("*", step_metric="step")

    def on_log(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        import wandb

        record = context["logs"] | {"step": state.global_step}
        if samples := context["samples"]:
            columns = list(dict.fromkeys(name for sample in samples for name in sample))
            cells = [[_cell(sample.get(name)) for name in columns] for sample in samples]
            record["completions"] = wandb.Table(columns, cells, allow_mixed_types=True)
        self.run.log(record)

    def close(self) -> None:
        if self.run:
            self.run.finish()


OUR_TRACKERS = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def make_trackers(report_to: list[str]) -> list[TrainerCallback]:
    """None of them reaches its service before training begins."""
    names = get_available_reporting_integrations() if "all" in report_to else []
    trackers = []
    for name in dict.fromkeys(n for n in (*names, *report_to) if n not in ("all", "none")):
        # MLflow's callback would follow its own refusal with a traceback.
        if name in (*OUR_TRACKERS, "mlflow") and importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"report_to={name!r} needs: pip install {name}")
        try:
            trackers.append((INTEGRATION_TO_CALLBACK | OUR_TRACKERS)[name]())
        except RuntimeError as error:  # transformers' way to say that a package is missing.
            raise ModuleNotFoundError(f"report_to={name!r}: {error}") from error
    return trackers


def _cell(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
