"""Keeps a run's work: checkpoints on schedule, a rolling one between them, and one at a stop."""

import logging
import shutil
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torch import Size, Tensor

from fp8lora.guards.terminal import printable
from fp8lora.training.config import TrainingConfig
from fp8lora.training.interrupts import Interrupts
from fp8lora.training.optimizer import Optimizer
from fp8lora.training.run import checkpoints
from fp8lora.training.run.policy import PolicyFiles
from fp8lora.training.timeline import Timeline
from fp8lora.training.world import LostRanks, World

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHARE_OF_TIME = 0.02  # At most, for rolling checkpoints.
_BYTES_A_SECOND = 2e8  # A guess at a checkpoint's cost, until one has been timed.


@dataclass
class Saver:
    """Every rank makes the same calls. `describe` gives what a checkpoint says of this step."""

    folder: Path
    args: TrainingConfig
    timeline: Timeline
    world: World
    interrupts: Interrupts
    optimizer: Optimizer
    files: PolicyFiles
    extra_state: dict[str, Tensor]
    describe: Callable[[], checkpoints.TrainingState]

    def __post_init__(self) -> None:
        self._written_step = self._saved_step = 0  # The last checkpoint, and the last lasting one.
        self._may_roll, self._written_at = True, time.monotonic()
        self._bytes = 4 * sum(shape.numel() for shape in self._shapes().values())
        self._seconds_to_write = self._bytes / _BYTES_A_SECOND

    @property
    def _step(self) -> int:
        return self.timeline.state.global_step

    def start_from(self, checkpoint: Path, step: int) -> None:
        self.load(checkpoint, step)
        self._written_step = step
        self._saved_step = step - 1 if checkpoints.is_rolling(checkpoint) else step

    def load(self, checkpoint: Path, step: int) -> None:
        tensors = checkpoints.read_tensors(checkpoint, self._shapes(), self.files.idle)
        self.files.restore_embeddings(checkpoint)
        self.optimizer.load_state(tensors, step)
        for name, tensor in self.extra_state.items():
            tensor.copy_(tensors[name])

    @property
    def is_due(self) -> bool:
        """A batch that is used for several steps is not stored, so this waits for its last."""
        args, timeline = self.args, self.timeline
        if timeline.is_at_end:
            return args.saves_checkpoints
        has_passed = timeline.has_passed(args.save_strategy, args.save_steps, self._saved_step)
        return has_passed and timeline.is_between_batches

    def save(self) -> bool:
        """Writes this step's checkpoint. False if it has one already."""
        if self._step <= self._saved_step:
            return False
        self._write(rolling=False)
        self._saved_step = self._step
        return True

    def roll(self) -> None:
        """Replaces the rolling checkpoint if that is cheap. A kill leaves no chance to save."""
        is_new = self._step > self._written_step
        if not (is_new and self.args.saves_checkpoints and self.timeline.is_between_batches):
            return
        if self.world.gather(self.world.is_main and self._can_afford_to_roll())[0]:
            try:
                self._write(rolling=True)
            except OSError as error:  # Nobody asked for this one, so it must not end the run.
                self._may_roll = False
                logger.warning("Keeping no rolling checkpoint from here on: %s.", printable(error))

    def allow_interrupts(self) -> None:
        """From here until the next update. Sharded ranks can only save together, so only here."""
        if not self.optimizer.is_sharded:
            self.interrupts.release()
            return
        self.interrupts.hold()
        if number := max(self.world.gather(self.interrupts.pending)):
            self.interrupts.pending = number
            self._save_before_stopping()
            self.interrupts.release()
            self.interrupts.hold()

    def guard(self, run: Callable[[], T]) -> T:
        """Calls `run`. Whatever stops it, its last whole step is saved first."""
        try:
            try:
                with self.world.naming_lost_ranks():
                    return run()
            finally:
                self.interrupts.hold()  # Even a signal that comes right now is caught below.
        except BaseException as error:
            self._leave_the_others(error)
            self._save_on_the_way_out(error)
            if isinstance(error, SystemExit) and not self.interrupts.pending:
                _report_exit(error, self._step)
            raise

    def _shapes(self) -> dict[str, Size]:
        extra = {name: tensor.shape for name, tensor in self.extra_state.items()}
        return self.optimizer.state_shapes() | extra

    def _can_afford_to_roll(self) -> bool:
        """In time, and in room: it must leave enough for the next checkpoint that is asked for."""
        is_quick = self._seconds_to_write < _SHARE_OF_TIME * (time.monotonic() - self._written_at)
        return self._may_roll and is_quick and shutil.disk_usage(self.folder).free > 3 * self._bytes

    @property
    def _has_unsaved_steps(self) -> bool:
        return self.args.saves_checkpoints and self._step > self._saved_step

    def _leave_the_others(self, error: BaseException) -> None:
        """Every rank holds the whole state, so the first that is left goes on as the main one."""
        world = self.world
        if world.processes == 1 or self.optimizer.is_sharded:
            return
        if isinstance(error, LostRanks):
            lost = error.ranks
        else:  # torchrun sends a signal as soon as any rank has died.
            lost = world.roll_call() if self.interrupts.pending else []
        if all(rank in lost for rank in range(world.process)):
            self.world = World()
            is_saved = checkpoints.checkpoint_path(self.folder, self._step).exists()
            self._saved_step = self._step if is_saved else 0

    def _save_on_the_way_out(self, error: BaseException) -> None:
        if not self._has_unsaved_steps:
            return
        if self.optimizer.is_half_applied:
            obstacle = "the optimizer failed partway through the next one"
        # The gradient's norm is shared, so that error alone is sure to stop every rank at once.
        elif self.optimizer.is_sharded and not isinstance(error, FloatingPointError):
            obstacle = "that takes every rank"
        else:
            try:
                return self._save_before_stopping()
            except Exception as failure:  # It must not hide what stopped the run.
                obstacle = printable(failure)
        logger.warning("Step %d could not be saved: %s.", self._step, obstacle)

    def _save_before_stopping(self) -> None:
        if self._has_unsaved_steps:
            if self.world.is_main:
                logger.warning(
                    "Saving step %d to %s before stopping. Continue it with --resume.",
                    *(self._step, printable(self.folder)),
                )
            self.save()
        if self.optimizer.is_sharded:
            self.world.gather(None)  # torchrun ends the other ranks once one has gone.

    def _write(self, *, rolling: bool) -> None:
        self.interrupts.hold()
        start = time.monotonic()
        if self.world.is_main or self.optimizer.is_sharded:
            tensors = self.optimizer.state() | self.extra_state
            write = self.files.writer(whole_model=False)  # That would double the tensors.
        if self.world.is_main:
            path = checkpoints.checkpoint_path(self.folder, self._step, rolling=rolling)
            checkpoints.write_checkpoint(
                path, self.describe(), tensors, write, self.files.write_drafter
            )
            best = self.timeline.state.best_global_step
            checkpoints.prune(self.folder, self.args.save_total_limit, best)
        self._written_step, self._written_at = self._step, time.monotonic()
        self._seconds_to_write = self._written_at - start


def _report_exit(error: SystemExit, step: int) -> None:
    """Status 0 would tell whatever started the run that it is finished."""
    # W&B puts an `exit` of its own in the place of `sys.exit`, and the builtin has a frame too.
    frames = reversed(traceback.extract_tb(error.__traceback__))
    place = next(f for f in frames if f.name != "exit" and "_sitebuiltins" not in f.filename)
    message = f"sys.exit({error.code!r}) at {place.filename}, line {place.lineno}, ended the run"
    message += f" after step {step}"
    if error.code is None or (isinstance(error.code, int) and error.code % 256 == 0):
        raise ValueError(message) from error
    logger.warning("%s.", printable(message))
