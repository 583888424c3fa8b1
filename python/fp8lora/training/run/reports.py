"""Where a run's numbers go: JSON Lines files and a progress bar."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from fp8lora.guards.disk import writing
from fp8lora.guards.terminal import messages_above_bars, printable
from fp8lora.training.run.checkpoints import scratch_folder

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "completions.jsonl"
# Step 1's line also holds the evaluation made before it, so that every line is a whole step.
INITIAL = "initial_"

Metrics = dict[str, float]

_ON_THE_BAR = ("loss", "reward", "logprob_gap", "eval_reward", "eval_loss")


def read_records(path: Path) -> list[dict[str, Any]]:
    """The steps' records in a file that `Reporter` wrote. Any other line is passed over."""
    return _read(path)[0]


def _read(path: Path) -> tuple[list[dict[str, Any]], list[bytes]]:
    """The records, and the lines that are none, less a last one that a kill cut short."""
    records, others = [], []
    *lines, unended = path.read_bytes().split(b"\n")
    for line in (*lines, unended):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and type(record.get("step")) is int:
            records.append(record)
        elif line.strip() and line is not unended:
            others.append(line)
    return records, others


def series(records: Iterable[Mapping[str, Any]], name: str) -> Iterator[tuple[int, float]]:
    """`(step, value)` wherever `name` was measured, step 0 included."""
    for record in records:
        for step, key in ((0, INITIAL + name), (record["step"], name)):
            if isinstance(record.get(key), int | float):
                yield step, record[key]


class Reporter:
    """Continues the folder's records after step `done`, dropping any later ones."""

    def __init__(self, folder: Path, done: int, total: int, *, hides_bar: bool) -> None:
        self._folder = folder
        _rewind(folder / SAMPLES_FILE, done)
        kept = _rewind(folder / METRICS_FILE, done)
        self._last = kept[-1] if kept and kept[-1]["step"] == done else {}
        self._to_close = ExitStack()
        self._shown: dict[str, str] = {}
        self._new_bar = partial(tqdm, total=total, initial=done, disable=hides_bar)
        self._bar: Any = None

    def start_bar(self) -> None:
        """Its clock starts with the first step, after any start-up and first evaluation."""
        if self._bar is None:
            self._to_close.enter_context(messages_above_bars())
            self._bar = self._to_close.enter_context(self._new_bar(unit="step"))

    @property
    def lacks_evaluation(self) -> bool:
        """Whether the latest step has a line, with no evaluation on it."""
        return bool(self._last) and not any(name.startswith("eval_") for name in self._last)

    def step(self, step: int, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        self._last = {"step": step, **metrics}
        append_records(self._folder / METRICS_FILE, [self._last])
        if samples:
            append_records(self._folder / SAMPLES_FILE, ({"step": step} | s for s in samples))
        self._show({name.removeprefix(INITIAL): value for name, value in metrics.items()})
        self._bar.update()

    def evaluation(self, metrics: Metrics) -> None:
        """Adds to the latest step's line, which was written first in case evaluating failed."""
        path, old = self._folder / METRICS_FILE, json_line(self._last)
        self._last |= metrics
        with writing(path), path.open("r+b") as file:
            start = file.seek(max(0, path.stat().st_size - len(old)))
            if file.read() == old:
                file.seek(start)
            file.write(json_line(self._last))
        self._show(metrics)

    def close(self) -> None:
        self._to_close.close()

    def _show(self, metrics: Metrics) -> None:
        self._shown |= {name: f"{metrics[name]:.3g}" for name in _ON_THE_BAR if name in metrics}
        if self._bar is not None:
            self._bar.set_postfix(self._shown, refresh=False)


def json_line(record: Mapping[str, Any]) -> bytes:
    """NaN and the infinities, which JSON lacks, become null."""
    plain = json.loads(json.dumps(record, default=str), parse_constant=lambda constant: None)
    return printable(json.dumps(plain, ensure_ascii=False)).encode() + b"\n"


def append_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with writing(path), path.open("ab") as file:
        file.writelines(map(json_line, records))


def _rewind(path: Path, step: int) -> list[dict[str, Any]]:
    """Leaves the records up to `step`, and returns them."""
    if not path.exists():
        return []
    records, others = _read(path)
    if others:
        aside = path.with_name(f"{path.name}.damaged")
        with writing(aside), aside.open("ab") as file:
            file.writelines(line + b"\n" for line in others)
        logger.warning("Moved %d unreadable lines to %s.", len(others), printable(aside))
    kept = [record for record in records if record["step"] <= step]
    with scratch_folder(path.parent) as scratch:
        append_records(scratch / path.name, kept)
        (scratch / path.name).replace(path)
    return kept
