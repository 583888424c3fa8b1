"""Calls transformers' `TrainerCallback`s from our loop."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, fields
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fp8lora.guards.device import local_rank
from fp8lora.training.config import TrainingConfig
from fp8lora.training.run.reports import Metrics
from fp8lora.training.run.trackers import OUR_TRACKERS, make_trackers
from fp8lora.training.world import World

logger = logging.getLogger(__name__)

_REQUESTS = ("should_training_stop", "should_save", "should_evaluate", "should_log")


class Callbacks:
    """`context` gives the keywords of every event."""

    def __init__(
        self,
        args: TrainingConfig,
        state: TrainerState,
        world: World,
        context: Callable[[], dict[str, Any]],
    ) -> None:
        self._args, self._state, self._world, self._context = args, state, world, context
        # The user's callbacks see the config as it was given. Trackers report ours, since TRL's
        # may have a token in `model_init_kwargs`.
        self.given_args: Any = args
        self.control = TrainerControl()
        self._trackers = make_trackers(args.report_to) if world.is_main else []
        self._callbacks: list[TrainerCallback] = []
        self._has_warned = False

    def add(self, callbacks: Iterable[Any]) -> None:
        for callback in callbacks:
            callback = callback() if isinstance(callback, type) else callback
            if not isinstance(callback, TrainerCallback):
                raise TypeError(f"{callback!r:.60} is not a transformers.TrainerCallback")
            self._callbacks.append(callback)
        if self._callbacks or self._trackers:
            vars(self._args).update(self._transformers_arguments() | vars(self._args))

    def __call__(self, event: str, **details: Any) -> None:
        keywords = self._context() | details
        for args, callbacks in ((self._args, self._trackers), (self.given_args, self._callbacks)):
            for callback in callbacks:
                returned = getattr(callback, event)(args, self._state, self.control, **keywords)
                self.control = self.control if returned is None else returned
        if self.control.should_epoch_stop and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "should_epoch_stop has no effect: the step decides which rows come next."
            )

    def agree(self) -> TrainerControl:
        """Makes what a callback asked for on any rank the request of all."""
        mine = [bool(getattr(self.control, name)) for name in _REQUESTS]
        for name, *asked in zip(_REQUESTS, *self._world.gather_from_processes(mine), strict=True):
            setattr(self.control, name, any(asked))
        return self.control

    @contextmanager
    def writing_to(self, folder: Path) -> Iterator[None]:
        """Meanwhile `args.output_dir` is the run's folder, whatever the working folder is."""
        with ExitStack() as stack:
            for args in (self._args, self.given_args):
                stack.callback(setattr, args, "output_dir", args.output_dir)
                args.output_dir = str(folder)
            for tracker in self._trackers:
                if type(tracker) in OUR_TRACKERS.values():  # A run that fails has no last event.
                    stack.callback(tracker.close)
            yield

    def begin_training(self) -> None:
        self.control = TrainerControl()
        self("on_train_begin")

    def begin_step(self) -> None:
        self.control.should_save = self.control.should_evaluate = self.control.should_log = False
        self("on_step_begin")

    def log(self, logs: Metrics, samples: Sequence[dict[str, Any]] = ()) -> None:
        logs["epoch"] = self._state.epoch
        self._state.log_history.append(logs | {"step": self._state.global_step})
        self("on_log", logs=logs, samples=samples)

    def evaluated(self, metrics: Metrics) -> Metrics:
        """`metrics`, with the `eval_*` numbers that the main rank's callbacks added or changed."""
        self.log(shown := dict(metrics))
        self("on_evaluate", metrics=shown)
        numbers = {
            name: float(value)
            for name, value in shown.items()
            if name.startswith("eval_")
            and (isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,)))
        }
        return self._world.gather(metrics | numbers)[0]

    def _transformers_arguments(self) -> dict[str, Any]:
        """What a callback may read from `TrainingArguments`, whether or not we have it."""
        world, device = self._world, self._context()["model"].device
        return {
            f.name: f.default for f in fields(TrainingArguments) if f.default is not MISSING
        } | {
            "world_size": world.processes,
            "process_index": world.process,
            "local_process_index": local_rank(),
            "local_rank": local_rank() if world.processes > 1 else -1,
            "should_log": world.is_main,
            "should_save": world.is_main,
            "n_gpu": int(device.type == "cuda"),
            "device": device,
            "train_batch_size": self._state.train_batch_size,
            "eval_batch_size": self._state.train_batch_size,
        }
