"""The loop around a trainer's step: resuming, evaluating, reporting and saving."""

import json
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from transformers import TrainerState, set_seed

from fp8lora.checkpoint.record import add_end_tokens
from fp8lora.data.encoding import Encoder
from fp8lora.lora_checks import check_trainable
from fp8lora.terminal import printable
from fp8lora.training import checkpoints, run_folder
from fp8lora.training.config import TrainingConfig, in_steps
from fp8lora.training.interrupts import Interrupts
from fp8lora.training.model import (
    describe,
    language_model,
    set_gradient_checkpointing,
)
from fp8lora.training.optimizer import Optimizer, learning_rate
from fp8lora.training.order import batch_indices, derive_seed
from fp8lora.training.plot import plot_curve
from fp8lora.training.policy import PolicyFiles
from fp8lora.training.reports import INITIAL, Metrics, Reporter, check_installed
from fp8lora.training.run_folder import Resume
from fp8lora.training.scorer import Scorer
from fp8lora.training.sharding import shard
from fp8lora.training.world import World

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=TrainingConfig)

_CHANGE_NO_RESULT = ("output_dir", "gradient_checkpointing")


class Trainer(ABC, Generic[Config]):
    """A subclass supplies the step. All its randomness must come from the seed and the step."""

    _kind: ClassVar[str]
    _headline: ClassVar[str]  # The metric to plot.
    _encoder: Encoder  # Set before this class's `__init__` runs.

    def __init__(
        self,
        model: Any,
        args: Config,
        tokenizer: Any,
        *,
        rows: int,
        rows_per_rank: int,
        data_fingerprint: str,
        rows_fingerprint: str,
        steps_per_batch: int = 1,
        fsdp: bool = False,
    ) -> None:
        """`rows_fingerprint` stands for the raw rows, and `data_fingerprint` for their tokens."""
        check_installed(args.report_to)
        check_trainable(model)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ValueError(
                "the model has nothing to train. Add an adapter with fp8lora.get_peft_model, or "
                "load one with PeftModel.from_pretrained(..., is_trainable=True)"
            )
        self.model, self.args, self.processing_class = model, args, tokenizer
        self.output_dir: Path | None = Path(args.output_dir) if args.output_dir else None
        self._world = World.join()
        self._rows, self._rows_per_batch = rows, rows_per_rank * self._world.size
        self._steps_per_batch = steps_per_batch
        steps = math.ceil(args.num_train_epochs * rows / self._rows_per_batch) * steps_per_batch
        self.state = TrainerState(
            max_steps=args.max_steps if args.max_steps > 0 else steps, epoch=0.0
        )
        inner = language_model(model)
        add_end_tokens(inner, list(self._encoder.stop_token_ids))
        self._files = PolicyFiles(model, tokenizer, args.chat_template_kwargs)
        self._settings = asdict(args) | describe(model) | {"processes": self._world.size}
        for name in ("revision", "dtype", "skip"):
            self._settings[name] = getattr(self._files.record, name)

        set_gradient_checkpointing(inner, bool(args.gradient_checkpointing))
        # Sharded ranks cannot retry a pass alone, so they recompute every layer.
        self._scorer = Scorer(inner, args.gradient_checkpointing == "auto" and not fsdp)
        self._device = self._scorer.device
        if fsdp:
            shard(self._scorer, self._device.type, self._world)
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._optimizer = Optimizer(self._weights, args, self._world)
        self._extra_state: dict[str, Tensor] = {}  # Saved in checkpoints, and restored in place.
        self._interrupts = Interrupts()
        self._is_half_applied = False
        self._saved_step = 0
        self._identity = {
            "trainer": self._kind,
            "seed": args.seed,
            "shuffle_dataset": args.shuffle_dataset,
            "rows_per_batch": self._rows_per_batch,
            "steps_per_batch": steps_per_batch,
            "training_rows": rows_fingerprint,
        }
        # The same rows may give other tokens: some templates print the date.
        self._settings["training_tokens"] = data_fingerprint

    @abstractmethod
    def _step(self) -> tuple[Metrics, list[dict[str, Any]]]:
        """Takes one optimizer step, and returns its metrics and any samples to record."""

    @abstractmethod
    def evaluate(self) -> Metrics:
        """Metrics named `eval_*` on the held-out rows; none if there are no such rows."""

    def train(self, resume_from_checkpoint: Resume = None) -> list[Metrics]:
        """Trains to the last step, saves the result in `output_dir`, and returns all metrics.

        `resume_from_checkpoint` is a checkpoint's folder, or True for `output_dir`'s latest.
        If anything stops the run, its last completed step is saved as a checkpoint first.
        """
        with ExitStack() as stack:
            folder, start = self._open(resume_from_checkpoint, stack)
            if start:
                self._resume(start)
            elif self.state.global_step:
                raise ValueError("this trainer has already taken steps: resume, or make a new one")
            reporter = None
            if self._world.is_main:
                run_folder.set_aside_after(folder, self.state.global_step)
                reporter = Reporter(folder, self.args, self.state.global_step, self.state.max_steps)
                stack.enter_context(closing(reporter))
            self._saved_step = self.state.global_step
            stack.enter_context(self._interrupts)
            try:
                try:
                    history = list(self._steps(folder, reporter))
                finally:
                    self._interrupts.hold()  # Even a signal that comes right now is caught below.
            except BaseException as error:
                self._save_on_the_way_out(folder, error)
                raise
            if reporter and history:
                plot_curve(folder, self._headline)
        self._world.gather(None)  # No rank returns before the result can be loaded.
        return history

    def _steps(self, folder: Path, reporter: Reporter | None) -> Iterator[Metrics]:
        state, initial = self.state, Metrics()
        self._allow_interrupts(folder)
        if state.global_step == 0:
            initial = {INITIAL + name: v for name, v in self._seeded_evaluation().items()}
        else:  # The run may have stopped between a step and its evaluation.
            is_owed = self._world.gather(bool(reporter and reporter.lacks_evaluation))[0]
            self._save_and_evaluate(folder, reporter, may_evaluate=is_owed)
        while state.global_step < state.max_steps:
            self._seed("step")
            timing: Metrics = {}
            with self._timed("step", timing):
                metrics, samples = self._step()
            metrics |= timing | {"epoch": state.epoch} | initial
            initial = {}
            if self._device.type == "cuda":
                metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated(self._device) / 2**30
            if reporter:
                reporter.step(state.global_step, metrics, samples)
            metrics |= self._save_and_evaluate(folder, reporter)
            yield {"step": state.global_step, **metrics}

    def _save_and_evaluate(
        self, folder: Path, reporter: Reporter | None, *, may_evaluate: bool = True
    ) -> Metrics:
        """Does what is due after this step. Saving comes first, since evaluating may fail."""
        step, total = self.state.global_step, self.state.max_steps
        save_every = in_steps(self.args.save_steps, total)
        evaluate_every = in_steps(self.args.eval_steps, total)
        # A batch that is used for several steps is not stored, so wait for its last.
        ends_batch = step % self._steps_per_batch == 0
        is_due = save_every and step // save_every > self._saved_step // save_every
        if step == total or (is_due and ends_batch):
            self._save_checkpoint(folder)
        if step == total:
            self._save_result(folder)
        is_on_schedule = evaluate_every and step % evaluate_every == 0
        evaluates = may_evaluate and (step == total or is_on_schedule)
        if ends_batch or evaluates:
            self._allow_interrupts(folder)
        metrics = self._seeded_evaluation() if evaluates else {}
        if reporter and metrics:
            reporter.evaluation(metrics)
        return metrics

    def _allow_interrupts(self, folder: Path) -> None:
        """From here until the next update. Sharded ranks can only save together, so only here."""
        if not self._optimizer.is_sharded:
            self._interrupts.release()
            return
        self._interrupts.hold()
        if number := max(self._world.gather(self._interrupts.pending)):
            self._interrupts.pending = number
            self._save_last_step(folder)
            self._interrupts.release()
            self._interrupts.hold()

    def _save_on_the_way_out(self, folder: Path, error: BaseException) -> None:
        if not self._has_unsaved_steps:
            return
        if self._is_half_applied:
            obstacle = "the optimizer failed partway through the next one"
        # The gradient's norm is shared, so that error alone is sure to stop every rank at once.
        elif self._optimizer.is_sharded and not isinstance(error, FloatingPointError):
            obstacle = "that takes every rank"
        else:
            try:
                return self._save_last_step(folder)
            except Exception as failure:  # It must not hide what stopped the run.
                obstacle = printable(failure)
        logger.warning("Step %d could not be saved: %s.", self.state.global_step, obstacle)

    @property
    def _has_unsaved_steps(self) -> bool:
        return bool(self.args.save_steps) and self.state.global_step > self._saved_step

    def _save_last_step(self, folder: Path) -> None:
        if self._has_unsaved_steps and self._world.is_main:
            logger.warning(
                "Saving step %d to %s before stopping. Continue it with --resume.",
                *(self.state.global_step, printable(folder)),
            )
        self._save_checkpoint(folder)
        if self._optimizer.is_sharded:
            self._world.gather(None)  # torchrun ends the other ranks once one has gone.

    def _next_indices(self) -> list[int]:
        """The rows of this step, for all ranks."""
        batch = self.state.global_step // self._steps_per_batch
        seed = self.args.seed if self.args.shuffle_dataset else None
        return batch_indices(batch, self._rows_per_batch, self._rows, seed)

    def _apply_gradient(self) -> Metrics:
        rate = learning_rate(self.args, self.state.global_step, self.state.max_steps)
        norm = self._optimizer.clip_gradients()
        self._interrupts.hold()  # Until this step is whole, and in the log.
        self._is_half_applied = True
        self._optimizer.step(rate)
        self._set_step(self.state.global_step + 1)
        self._is_half_applied = False
        return {"grad_norm": norm, "learning_rate": rate}

    def _set_step(self, step: int) -> None:
        self.state.global_step = step
        self.state.epoch = step / self._steps_per_batch * self._rows_per_batch / self._rows

    def _seed_for(self, purpose: str) -> int:
        return derive_seed(self.args.seed, purpose, self.state.global_step, self._world.rank)

    def _seed(self, purpose: str) -> None:
        set_seed(self._seed_for(purpose))

    def _seeded_evaluation(self) -> Metrics:
        self._seed("evaluation")
        return self.evaluate()

    @contextmanager
    def _timed(self, phase: str, metrics: Metrics) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        metrics[f"time/{phase}"] = time.perf_counter() - start

    def _open(self, resume: Resume, stack: ExitStack) -> tuple[Path, Path | None]:
        """The run's folder and the checkpoint to start from, as the main rank finds them."""
        found: Any = None
        if self._world.is_main:
            folder = self.output_dir or run_folder.default_folder(self._kind, resume=resume is True)
            try:
                run_folder.possible_starts(folder, resume)  # Refuse before leaving a lock file.
                stack.enter_context(run_folder.owning(folder))
                found = folder, run_folder.find_start(folder, resume)
            except (OSError, ValueError) as error:
                found = error
        found = self._world.gather(found)[0]
        if isinstance(found, Exception):
            raise found
        self.output_dir, start = found
        if resume and not start:
            logger.warning("%s has no checkpoint yet: starting from step 0.", self.output_dir)
        return found

    def _resume(self, checkpoint: Path) -> None:
        stored = checkpoints.read_state(checkpoint)
        for name, value in self._identity.items():
            if stored.identity.get(name, value) != value:
                raise ValueError(
                    f"cannot resume from {checkpoint}: its {name} was {stored.identity[name]!r}, "
                    f"and is now {value!r}. Restore that, or start a new run from its adapter"
                )
        if stored.step > self.state.max_steps:
            raise ValueError(f"{checkpoint} is already past the last step, {self.state.max_steps}")
        # Through JSON, as the stored ones went: a tuple is then a list, and a date is text.
        for name, value in json.loads(json.dumps(self._settings, default=str)).items():
            if name in _CHANGE_NO_RESULT or (was := stored.settings.get(name, value)) == value:
                continue
            if name != "training_tokens":
                logger.warning("Resuming with %s changed from %r to %r.", name, was, value)
            elif "training_rows" in stored.identity:
                logger.warning(
                    "The same rows now give other tokens, as when a template has a date."
                )
            else:
                logger.warning(
                    "The training tokens differ from the checkpoint's, whose format version "
                    "cannot tell if the rows changed or only how they are written out."
                )
        extra_shapes = {name: tensor.shape for name, tensor in self._extra_state.items()}
        tensors = checkpoints.read_tensors(
            checkpoint, self._optimizer.state_shapes() | extra_shapes
        )
        self._files.restore_embeddings(checkpoint)
        self._optimizer.load_state(tensors, stored.step)
        for name, tensor in self._extra_state.items():
            tensor.copy_(tensors[name])
        self._set_step(stored.step)
        self._is_half_applied = False

    def _save_checkpoint(self, folder: Path) -> None:
        if not self._has_unsaved_steps:
            return
        step = self.state.global_step
        if self._world.is_main or self._optimizer.is_sharded:
            tensors = self._optimizer.state() | self._extra_state
            write = self._files.writer(whole_model=False)  # That would double the tensors.
        if self._world.is_main:
            state = checkpoints.TrainingState(step, self._identity, self._settings)
            checkpoints.write_checkpoint(folder, state, tensors, write, self.args.save_total_limit)
        self._saved_step = step

    def _save_result(self, folder: Path) -> None:
        write = self._files.writer(whole_model=True)
        if self._world.is_main:
            run_folder.write_result(folder, write)
