"""Where a run's numbers go: JSON Lines files, a progress bar, TensorBoard and Weights & Biases."""

import importlib.util
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from fp8lora.disk import writing
from fp8lora.terminal import printable
from fp8lora.training.checkpoints import scratch_folder
from fp8lora.training.config import TrainingConfig, in_steps

METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "completions.jsonl"
# Step 1's line also holds the evaluation made before it, so that every line is a whole step.
INITIAL = "initial_"

Metrics = dict[str, float]

_ON_THE_BAR = ("loss", "reward", "logprob_gap", "eval_reward", "eval_loss")


def read_records(path: Path) -> list[dict[str, Any]]:
    """The lines of a file that `Reporter` wrote, less a last one that a kill cut short."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line))
            int(records[-1]["step"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path}, line {number}: not a step's record") from None
    return records


def series(records: Iterable[Mapping[str, Any]], name: str) -> Iterator[tuple[int, float]]:
    """`(step, value)` wherever `name` was measured, step 0 included."""
    for record in records:
        for step, key in ((0, INITIAL + name), (record["step"], name)):
            if record.get(key) is not None:
                yield step, record[key]


def check_installed(report_to: list[str]) -> None:
    for name in report_to:
        if name != "none" and importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"report_to={name!r} needs: pip install 'fp8lora[{name}]'")


class Reporter:
    """Continues the folder's records after step `done`, dropping any later ones."""

    def __init__(self, folder: Path, args: TrainingConfig, done: int, total: int) -> None:
        self._folder, self._logging_steps = folder, in_steps(args.logging_steps, total)
        for name in (METRICS_FILE, SAMPLES_FILE):
            _rewind(folder / name, done)
        self._board: Any = None
        self._wandb: Any = None
        if "tensorboard" in args.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)
        if "wandb" in args.report_to:
            import wandb

            project = os.environ.get("WANDB_PROJECT", "fp8lora")
            self._wandb = wandb.init(
                project=project, name=args.run_name, dir=str(folder), config=asdict(args)
            )
        self._shown: dict[str, str] = {}
        self._bar = tqdm(total=total, initial=done, unit="step", disable=args.disable_tqdm)

    def step(self, step: int, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        finite = {name: v if math.isfinite(v) else None for name, v in metrics.items()}
        _append(self._folder / METRICS_FILE, [{"step": step, **finite}])
        if samples:
            _append(self._folder / SAMPLES_FILE, [{"step": step, **sample} for sample in samples])
        if initial := {
            k.removeprefix(INITIAL): v for k, v in metrics.items() if k.startswith(INITIAL)
        }:
            self._send(0, initial)
        if step % self._logging_steps == 0 or any(k.startswith("eval_") for k in metrics):
            self._send(step, {k: v for k, v in metrics.items() if not k.startswith(INITIAL)})
        for name in _ON_THE_BAR:
            if (value := metrics.get(name, initial.get(name))) is not None:
                self._shown[name] = f"{value:.3g}"
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()

    def _send(self, step: int, metrics: Metrics) -> None:
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(metrics, step=step)


def _append(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = (printable(json.dumps(r, ensure_ascii=False, default=str)) + "\n" for r in records)
    with writing(path), path.open("a", encoding="utf-8", newline="\n") as file:
        file.writelines(lines)


def _rewind(path: Path, step: int) -> None:
    if path.exists():
        with scratch_folder(path.parent) as scratch:
            _append(scratch / path.name, (r for r in read_records(path) if r["step"] <= step))
            (scratch / path.name).replace(path)
