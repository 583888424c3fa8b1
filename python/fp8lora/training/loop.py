"""The loop around a trainer's step: resuming, evaluating, reporting and saving."""

import copy
import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from transformers import TrainerControl, TrainerState, set_seed

from fp8lora.checkpoint.record import add_end_tokens
from fp8lora.data.encoding import Encoder
from fp8lora.guards.terminal import printable
from fp8lora.interop.lora_checks import check_trainable
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.training.callbacks import Callbacks
from fp8lora.training.config import TrainingConfig, in_steps
from fp8lora.training.experts import announce_expert_adapters, balancing_weight
from fp8lora.training.interrupts import Interrupts
from fp8lora.training.model import (
    describe,
    language_model,
    set_gradient_checkpointing,
)
from fp8lora.training.optimizer import Optimizer
from fp8lora.training.order import batch_indices, derive_seed
from fp8lora.training.run import checkpoints, run_folder
from fp8lora.training.run.best import Best
from fp8lora.training.run.plot import Plot
from fp8lora.training.run.policy import PolicyFiles
from fp8lora.training.run.reports import INITIAL, Metrics, Reporter, check_installed
from fp8lora.training.run.resuming import check_resumable, open_run, warn_of_changes
from fp8lora.training.run.run_folder import Resume
from fp8lora.training.sharding import shard
from fp8lora.training.world import World

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=TrainingConfig)


class Trainer(ABC, Generic[Config]):
    """A subclass supplies the step. All its randomness must come from the seed and the step."""

    _kind: ClassVar[str]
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
        has_held_out_rows: bool,
        steps_per_batch: int = 1,
        fsdp: bool = False,
    ) -> None:
        """`rows_fingerprint` stands for the raw rows, and `data_fingerprint` for their tokens."""
        check_installed(args.report_to)
        check_trainable(model)
        if args.metric_for_best_model and not has_held_out_rows:
            raise ValueError(
                "metric_for_best_model and keeping the best model need an eval_dataset"
            )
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
        steps = args.max_steps if args.max_steps > 0 else steps
        self.state = TrainerState(
            max_steps=steps,
            epoch=0.0,
            num_train_epochs=math.ceil(steps / steps_per_batch * self._rows_per_batch / rows),
            train_batch_size=args.per_device_train_batch_size,
            is_world_process_zero=self._world.is_main,
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
        )
        self.state.compute_steps(args, steps)
        self._best = Best(args, self.state)
        self._callbacks = Callbacks(args, self.state, self._world, self._callback_context)
        inner = language_model(model)
        add_end_tokens(inner, list(self._encoder.stop_token_ids))
        self._files = PolicyFiles(model, tokenizer, args.chat_template_kwargs)
        self._settings = asdict(args) | describe(model) | {"processes": self._world.size}
        for name in ("revision", "dtype", "skip"):
            self._settings[name] = getattr(self._files.record, name)

        set_gradient_checkpointing(inner, bool(args.gradient_checkpointing))
        balancing = balancing_weight(inner, args.router_aux_loss_coef)
        # Sharded ranks cannot retry a pass alone, so they recompute every layer.
        sizes_recomputation = args.gradient_checkpointing == "auto" and not fsdp
        self._scorer = Scorer(inner, sizes_recomputation, balancing_weight=balancing)
        if self._world.is_main:
            announce_expert_adapters(model)
        self._device = self._scorer.device
        if fsdp:
            shard(self._scorer, self._device.type, self._world)
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._optimizer = Optimizer(self._weights, args, self._world)
        self._extra_state: dict[str, Tensor] = {}  # Saved in checkpoints, and restored in place.
        self._postponed: list[list[int]] = []  # See `TrainingState`.
        self._interrupts = Interrupts()
        self._is_half_applied = False
        self._saved_step = 0
        self._own_folder: Path | None = None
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

    def _warm_up(self) -> None:
        """Does what only the first step would wait for, so that no estimate counts it."""

    def _wind_down(self) -> None:
        """Frees what was kept for a next step."""

    def add_callback(self, callback: Any) -> None:
        """Takes a `transformers.TrainerCallback`, or its class."""
        self._callbacks.add([callback])

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes the model as it is now, as `train` writes its result. Every rank must call it."""
        folder = Path(
            output_dir or self.output_dir or run_folder.default_folder(self._kind, resume=False)
        )
        if folder.resolve() != self._own_folder:
            run_folder.check_not_a_run(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._save_result(folder)
        self._world.gather(None)

    def _start_callbacks(self, callbacks: Sequence[Any] | None, given_args: Any) -> None:
        """The last thing in a subclass's `__init__`. Callbacks see the config that was given."""
        self._callbacks.args = given_args or self.args
        self._callbacks.add(callbacks or ())
        self._callbacks("on_init_end")

    def _callback_context(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "processing_class": self.processing_class,
            "optimizer": self._optimizer.adamw,
            "lr_scheduler": self._scheduler(),
            "train_dataloader": None,
            "eval_dataloader": None,
        }

    def train(self, resume_from_checkpoint: Resume = None) -> list[Metrics]:
        """Trains to the last step, saves the result in `output_dir`, and returns all metrics.

        `resume_from_checkpoint` is a checkpoint's folder, or True for `output_dir`'s latest.
        If anything stops the run, its last completed step is saved as a checkpoint first.
        """
        with ExitStack() as stack:
            resume = resume_from_checkpoint
            folder, start = open_run(self.output_dir, self._kind, resume, self._world, stack)
            self.output_dir = folder
            if start:
                self._resume(start)
            elif self.state.global_step:
                raise ValueError("this trainer has already taken steps: resume, or make a new one")
            reporter = None
            if self._world.is_main:
                run_folder.set_aside_after(folder, self.state.global_step)
                reporter = Reporter(folder, self.args, self.state.global_step, self.state.max_steps)
                stack.enter_context(closing(reporter))
            self._saved_step, self._own_folder = self.state.global_step, folder.resolve()
            for record in self._world.gather(self._best.candidates(folder) if reporter else [])[0]:
                self._best.offer(folder, record["step"], record)
            if self._callbacks.args.output_dir is None:
                self._callbacks.args = copy.copy(self._callbacks.args)
                self._callbacks.args.output_dir = str(folder)
            stack.enter_context(self._interrupts)
            history, plot = [], Plot(folder, self.args.headline)
            try:
                try:
                    for metrics in self._steps(folder, reporter):
                        history.append(metrics)
                        if reporter:
                            plot.draw_if_due()
                finally:
                    self._interrupts.hold()  # Even a signal that comes right now is caught below.
            except BaseException as error:
                self._save_on_the_way_out(folder, error)
                raise
            if reporter and history:
                plot.draw()
        self._world.gather(None)  # No rank returns before the result can be loaded.
        self._callbacks("on_train_end")
        return history

    def _steps(self, folder: Path, reporter: Reporter | None) -> Iterator[Metrics]:
        args, state, callbacks, initial = self.args, self.state, self._callbacks, Metrics()
        self._allow_interrupts(folder)
        callbacks.control = TrainerControl()
        callbacks("on_train_begin")
        if state.global_step:  # The run may have stopped between a step and its evaluation.
            is_owed = self._world.gather(bool(reporter and reporter.lacks_evaluation))[0]
            self._save_and_evaluate(folder, reporter, may_evaluate=is_owed)
        elif args.eval_strategy != "no" if args.eval_on_start is None else args.eval_on_start:
            initial = {INITIAL + name: value for name, value in self._evaluation(None).items()}
        begins_epoch = True
        while state.global_step < state.max_steps and not callbacks.agree().should_training_stop:
            self._warm_up()
            if reporter:
                reporter.start_bar()
            if begins_epoch:
                callbacks("on_epoch_begin")
            callbacks.begin_step()
            self._seed("step")
            timing: Metrics = {}
            with self._timed("step", timing):
                metrics, samples = self._step()
            metrics |= timing | {"epoch": state.epoch}
            if self._device.type == "cuda":
                metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated(self._device) / 2**30
            if reporter:
                reporter.step(state.global_step, metrics | initial, samples)
            callbacks("on_step_end")
            if callbacks.control.should_log or self._has_passed("steps", args.logging_steps):
                self._log(metrics)
            begins_epoch = self._has_passed("epoch", 0)
            if begins_epoch or state.global_step == state.max_steps:
                callbacks("on_epoch_end")
            metrics |= initial | self._save_and_evaluate(folder, reporter)
            initial = {}
            yield {"step": state.global_step, **metrics}
        self._settle_result(folder)
        self._wind_down()

    def _has_passed(self, strategy: str, interval: float, since: int | None = None) -> bool:
        """Whether an interval, or an epoch, has ended since step `since`, by default the last."""

        def ended(step: int) -> int:
            if strategy == "epoch":
                return step // self._steps_per_batch * self._rows_per_batch // self._rows
            every = in_steps(interval, self.state.max_steps) if strategy == "steps" else 0
            return every and step // every

        step = self.state.global_step
        return ended(step) > ended(step - 1 if since is None else since)

    def _save_and_evaluate(
        self, folder: Path, reporter: Reporter | None, *, may_evaluate: bool = True
    ) -> Metrics:
        """Does what is due after this step. Saving comes first, since evaluating may fail."""
        args, step, control = self.args, self.state.global_step, self._callbacks.agree()
        is_last = step == self.state.max_steps
        # A batch that is used for several steps is not stored, so wait for its last.
        ends_batch = step % self._steps_per_batch == 0
        is_due = self._has_passed(args.save_strategy, args.save_steps, since=self._saved_step)
        if control.should_save or (is_due and ends_batch) or (is_last and args.saves_checkpoints):
            self._save_checkpoint(folder)
        if is_last:
            self._save_result(folder)
        is_due = is_last or self._has_passed(args.eval_strategy, args.eval_steps)
        evaluates = control.should_evaluate or (is_due and args.eval_strategy != "no")
        if ends_batch or evaluates:
            self._allow_interrupts(folder)
        if not (evaluates and may_evaluate):
            return {}
        metrics = self._evaluation(reporter)
        is_best = self._best.offer(folder, step, metrics)
        if self._callbacks.agree().should_save or (is_best and args.saves_checkpoints):
            self._save_checkpoint(folder)
            self._allow_interrupts(folder)
        return metrics

    def _evaluation(self, reporter: Reporter | None) -> Metrics:
        self._seed("evaluation")
        if metrics := self.evaluate():
            if reporter:
                reporter.evaluation(metrics)
            self._best.check(metrics)
            self._log(metrics)
            self._callbacks("on_evaluate", metrics=dict(metrics))
        return metrics

    def _log(self, metrics: Metrics) -> None:
        logs = metrics | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self._callbacks("on_log", logs=logs)

    def _settle_result(self, folder: Path) -> None:
        """For a run that a callback stopped, or whose result is not its last step."""
        step, best = self.state.global_step, self.state.best_global_step
        if step < self.state.max_steps:
            if self.args.saves_checkpoints:
                self._save_checkpoint(folder)
            self._interrupts.hold()
            self._save_result(folder)
        if self.args.load_best_model_at_end and best not in (None, step):
            self._interrupts.hold()
            checkpoint = checkpoints.checkpoint_path(folder, best)
            if damage := checkpoints.find_damage(checkpoint):
                raise ValueError(f"{damage}. The result is therefore the last step, not the best")
            self._load_tensors(checkpoint, best)
            self._save_result(folder)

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
        return self.args.saves_checkpoints and self.state.global_step > self._saved_step

    def _save_last_step(self, folder: Path) -> None:
        if self._has_unsaved_steps and self._world.is_main:
            logger.warning(
                "Saving step %d to %s before stopping. Continue it with --resume.",
                *(self.state.global_step, printable(folder)),
            )
        if self._has_unsaved_steps:
            self._write_checkpoint(folder)
        if self._optimizer.is_sharded:
            self._world.gather(None)  # torchrun ends the other ranks once one has gone.

    def _next_indices(self) -> list[int]:
        """The rows of this step, for all ranks."""
        return self._indices_of(self.state.global_step // self._steps_per_batch)

    def _indices_of(self, batch: int) -> list[int]:
        seed = self.args.seed if self.args.shuffle_dataset else None
        return batch_indices(batch, self._rows_per_batch, self._rows, seed)

    def _apply_gradient(self, postponed: list[list[int]] | None = None) -> Metrics:
        rate = float(self._scheduler().get_last_lr()[0])
        norm = self._optimizer.clip_gradients()
        self._callbacks("on_pre_optimizer_step")
        self._interrupts.hold()  # Until this step is whole, and in the log.
        self._is_half_applied = True
        self._optimizer.step(rate)
        self._set_step(self.state.global_step + 1)
        self._postponed = self._postponed if postponed is None else postponed
        self._is_half_applied = False
        self._callbacks("on_optimizer_step")
        return {"grad_norm": norm, "learning_rate": rate}

    def _scheduler(self) -> Any:
        return self.args.scheduler(done=self.state.global_step, total=self.state.max_steps)

    def _set_step(self, step: int) -> None:
        self.state.global_step = step
        self.state.epoch = step / self._steps_per_batch * self._rows_per_batch / self._rows

    def _seed_for(self, purpose: str) -> int:
        return derive_seed(self.args.seed, purpose, self.state.global_step, self._world.rank)

    def _seed(self, purpose: str) -> None:
        set_seed(self._seed_for(purpose))

    @contextmanager
    def _timed(self, phase: str, metrics: Metrics) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        metrics[f"time/{phase}"] = time.perf_counter() - start

    def _resume(self, checkpoint: Path) -> None:
        stored = checkpoints.read_state(checkpoint)
        check_resumable(checkpoint, stored, self._identity, self.state.max_steps, self._world.size)
        warn_of_changes(stored, self._settings)
        self._load_tensors(checkpoint, stored.step)
        self._set_step(stored.step)
        self._postponed = stored.postponed
        self._is_half_applied = False

    def _load_tensors(self, checkpoint: Path, step: int) -> None:
        extra_shapes = {name: tensor.shape for name, tensor in self._extra_state.items()}
        tensors = checkpoints.read_tensors(
            checkpoint, self._optimizer.state_shapes() | extra_shapes
        )
        self._files.restore_embeddings(checkpoint)
        self._optimizer.load_state(tensors, step)
        for name, tensor in self._extra_state.items():
            tensor.copy_(tensors[name])

    def _save_checkpoint(self, folder: Path) -> None:
        if self.state.global_step > self._saved_step:
            self._interrupts.hold()
            self._write_checkpoint(folder)
            self._callbacks("on_save")

    def _write_checkpoint(self, folder: Path) -> None:
        step = self.state.global_step
        if self._world.is_main or self._optimizer.is_sharded:
            tensors = self._optimizer.state() | self._extra_state
            write = self._files.writer(whole_model=False)  # That would double the tensors.
        if self._world.is_main:
            state = checkpoints.TrainingState(
                step, self._identity, self._settings, postponed=self._postponed
            )
            keep = self.args.save_total_limit, self.state.best_global_step
            checkpoints.write_checkpoint(folder, state, tensors, write, *keep)
        self._saved_step = step

    def _save_result(self, folder: Path) -> None:
        write = self._files.writer(whole_model=True)
        if self._world.is_main:
            run_folder.write_result(folder, write)
