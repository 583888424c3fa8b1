"""The loop around a trainer's step: step, report, save, evaluate."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from transformers import set_seed

from fp8lora.checkpoint.record import add_end_tokens
from fp8lora.data.chat.prompting import Prompting, trained_prompting
from fp8lora.data.encoding import Encoder
from fp8lora.interop.lora_checks import check_trainable
from fp8lora.parallel.cuts import check_split
from fp8lora.parallel.ranks import AWAITS_FSDP, ranks_of
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.training.callbacks import Callbacks
from fp8lora.training.config import TrainingConfig
from fp8lora.training.interrupts import Interrupts
from fp8lora.training.model import (
    announce_expert_adapters,
    balancing_weight,
    describe,
    language_model,
    set_gradient_checkpointing,
)
from fp8lora.training.optimizer import Optimizer
from fp8lora.training.order import derive_seed
from fp8lora.training.run import checkpoints, run_folder
from fp8lora.training.run.best import Best
from fp8lora.training.run.hub import Hub
from fp8lora.training.run.plot import Plot
from fp8lora.training.run.policy import PolicyFiles
from fp8lora.training.run.reports import INITIAL, Metrics, Reporter
from fp8lora.training.run.resuming import check_resumable, warn_of_changes
from fp8lora.training.run.run_folder import Resume, open_run
from fp8lora.training.run.saver import Saver
from fp8lora.training.sharding import shard
from fp8lora.training.timeline import Timeline
from fp8lora.training.world import World

Config = TypeVar("Config", bound=TrainingConfig)


class Trainer(ABC, Generic[Config]):
    """A subclass supplies the step. All its randomness must come from the seed and the step."""

    _kind: ClassVar[str]
    _encoder: Encoder  # These two are set before this class's `__init__` runs.
    _prompting: Prompting
    _saver: Saver  # These two are set by `train`.
    _settings: dict[str, Any]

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
        check_trainable(model)
        if ranks := ranks_of(model):
            check_split(ranks.size, fsdp=fsdp)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ValueError(
                "the model has nothing to train. Add an adapter with fp8lora.get_peft_model, or "
                "load one with PeftModel.from_pretrained(..., is_trainable=True)"
            )
        if hasattr(model, AWAITS_FSDP) and not fsdp:
            raise ValueError("the model was loaded with fsdp=True: set that in an SFTConfig too")
        self.model, self.args, self.processing_class = model, args, tokenizer
        self.output_dir = Path(args.output_dir).absolute() if args.output_dir else None
        self._world = world = World.join(args.ddp_timeout, ranks)
        self._timeline = Timeline(args, world, rows, rows_per_rank * world.size, steps_per_batch)
        self.state = self._timeline.state
        self._best = Best(args, self.state, has_held_out_rows=has_held_out_rows)
        self._callbacks = Callbacks(args, self.state, world, self._callback_context)
        self._interrupts = Interrupts()
        self._reporter: Reporter | None = None  # The main rank's, set by `train`.
        self._started_in = Path()  # The working folder, as it was when a running `train` began.
        self._own_folder: Path | None = None

        inner = language_model(model)
        add_end_tokens(inner, list(self._encoder.stop_token_ids))
        kwargs = dict(self._encoder.chat_template_kwargs) or None
        self._prompting = replace(self._prompting, chat_template_kwargs=kwargs)
        was = trained_prompting(inner)  # Sampling with tools or an agent is not training with them.
        inner.fp8lora_prompting = replace(self._prompting, tools=was.tools, played_by=was.played_by)
        self._files = PolicyFiles(model, tokenizer)
        self._hub = Hub(args, self._files, world, self._kind)
        # What a checkpoint holds besides the optimizer: see `TrainingState`. A subclass adds to it.
        self._identity = {
            "trainer": self._kind,
            "seed": args.seed,
            "shuffle_dataset": args.shuffle_dataset,
            "rows_per_batch": rows_per_rank * world.size,
            "steps_per_batch": steps_per_batch,
            "training_rows": rows_fingerprint,
        }
        self._facts = describe(model) | {"processes": world.processes}  # Stored beside `args`.
        self._facts |= {n: getattr(self._files.record, n) for n in ("revision", "dtype", "skip")}
        self._facts["chat_template_kwargs"] = kwargs
        self._facts["training_tokens"] = data_fingerprint  # Some templates print the date.
        self._extra_state: dict[str, Tensor] = {}  # Restored in place.
        self._postponed: list[list[int]] = []
        self._replaced: list[int] = []

        set_gradient_checkpointing(inner, bool(args.gradient_checkpointing))
        balancing = balancing_weight(inner, args.router_aux_loss_coef)
        # Sharded ranks cannot retry a pass alone, so they recompute every layer.
        sizes_recomputation = args.gradient_checkpointing == "auto" and not (
            fsdp or world.split > 1
        )
        self._scorer = Scorer(inner, sizes_recomputation, balancing_weight=balancing)
        if world.is_main:
            announce_expert_adapters(model)
        self._device = self._scorer.device
        if fsdp:
            shard(self._scorer, self._device, world)
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._optimizer = Optimizer(self._weights, args, world, self.state.max_steps)

    def train(self, resume_from_checkpoint: Resume = None) -> list[Metrics]:
        """Trains to the last step, saves the result in `output_dir`, and returns all metrics.

        `resume_from_checkpoint` is a checkpoint's folder, or True for `output_dir`'s latest.
        If anything stops the run, its last completed step is saved as a checkpoint first.
        """
        with ExitStack() as stack:
            self._open(resume_from_checkpoint, stack)
            with self._interrupts:
                history = self._saver.guard(self._run)
            self._world.gather(None)  # No rank returns before the result can be loaded.
            self._callbacks("on_train_end")
            if self.args.push_to_hub:
                self.push_to_hub()
        return history

    @abstractmethod
    def evaluate(self) -> Metrics:
        """Metrics named `eval_*` on the held-out rows; none if there are no such rows."""

    def add_callback(self, callback: Any) -> None:
        """Takes a `transformers.TrainerCallback`, or its class."""
        self._callbacks.add([callback])

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes the model as it is now, as `train` writes its result. Every rank must call it."""
        folder = self._folder(output_dir)
        if folder.resolve() != self._own_folder:
            run_folder.check_not_a_run(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._files.save_result(folder, self._world)
        self._world.gather(None)
        if self.args.push_to_hub:
            self.push_to_hub("Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Uploads the model as it is now. `card` is any of `model_name`, `dataset_name` and `tags`.

        Every rank must call it. The main one gets the commit, or without `blocking` its future.
        """
        (folder := self._folder()).mkdir(parents=True, exist_ok=True)
        self._hub.connect(folder, token, private)
        upload = self._hub.push(folder, commit_message, token=token, revision=revision, **card)
        return upload.result() if upload and blocking else upload

    def _folder(self, given: str | os.PathLike[str] | None = None) -> Path:
        given = given or self.output_dir or run_folder.default_folder(self._kind, resume=False)
        return self._started_in / os.path.expanduser(given)

    # The loop.

    def _open(self, resume: Resume, stack: ExitStack) -> None:
        """Takes the output folder until `stack` closes, and goes to the step to start from."""
        world, state = self._world, self.state
        if not (resume and isinstance(resume, str | os.PathLike)):
            resume = bool(resume)
        self.args.__post_init__()  # A field may have been set since, as to extend the run.
        self._timeline.set_length()
        self._settings = asdict(self.args) | self._facts
        stack.enter_context(chdir("."))  # Comes back from wherever user code has gone.
        self._started_in = Path.cwd()
        stack.callback(setattr, self, "_started_in", Path())
        folder, start = open_run(self.output_dir, self._kind, resume, world, stack)
        self.output_dir = folder
        self._saver = Saver(
            *(folder, self.args, self._timeline, world, self._interrupts),
            *(self._optimizer, self._files, self._extra_state, self._training_state),
        )
        if start:
            self._resume(start)
        elif state.global_step:
            raise ValueError("this trainer has already taken steps: resume, or make a new one")
        if self.args.push_to_hub:  # A bad name or token must show before the first step.
            self._hub.connect(folder)
        self._optimizer.schedule_from(state.global_step, state.max_steps)
        if world.is_main:
            run_folder.set_aside_after(folder, state.global_step)
            steps = state.global_step, state.max_steps
            reporter = Reporter(folder, *steps, hides_bar=self.args.disable_tqdm)
            self._reporter = stack.enter_context(closing(reporter))
        self._own_folder = folder.resolve()
        self._best.recall(folder, world)
        stack.enter_context(self._callbacks.writing_to(folder))

    def _run(self) -> list[Metrics]:
        args, state, timeline, callbacks = self.args, self.state, self._timeline, self._callbacks
        self._saver.allow_interrupts()
        callbacks.begin_training()
        history: list[Metrics] = []
        initial, plot = Metrics(), Plot(self._saver.folder, args.headline)
        if state.global_step:  # The run may have stopped between a step and its evaluation.
            is_owed = bool(self._reporter and self._reporter.lacks_evaluation)
            self._save_and_evaluate(may_evaluate=self._world.gather(is_owed)[0])
        elif args.eval_strategy != "no" if args.eval_on_start is None else args.eval_on_start:
            initial = {INITIAL + name: value for name, value in self._evaluation().items()}

        while not (timeline.is_at_end or callbacks.agree().should_training_stop):
            self._warm_up()
            if self._reporter:
                self._reporter.start_bar()
            if not history or timeline.has_passed("epoch"):
                callbacks("on_epoch_begin")
            callbacks.begin_step()
            metrics, samples = self._measured_step()
            if self._reporter:
                self._reporter.step(state.global_step, metrics | initial, samples)
            callbacks("on_step_end")
            if callbacks.control.should_log or timeline.has_passed("steps", args.logging_steps):
                callbacks.log(dict(metrics), samples)
            if timeline.is_at_end or timeline.has_passed("epoch"):
                callbacks("on_epoch_end")
            history.append({"step": state.global_step} | metrics | initial)
            history[-1] |= self._save_and_evaluate()
            initial = {}
            if self._reporter:
                plot.draw_if_due()

        self._settle_result()
        self._wind_down()
        if self._reporter:
            self._reporter.close()  # `on_train_end` may read what it wrote.
            if history:
                plot.draw()
        return history

    def _measured_step(self) -> tuple[Metrics, list[dict[str, Any]]]:
        self._seed("step")
        with self._timed("step", timing := Metrics()):
            metrics, samples = self._step()
        metrics |= timing | {"epoch": self.state.epoch}
        if self._device.type == "cuda":
            metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated(self._device) / 2**30
        return metrics, samples

    def _save_and_evaluate(self, *, may_evaluate: bool = True) -> Metrics:
        """Does what is due after this step. Saving comes first, since evaluating may fail."""
        args, timeline, saver = self.args, self._timeline, self._saver
        asked = self._callbacks.agree()
        if asked.should_save or saver.is_due:
            self._save_checkpoint()
        saver.roll()
        if timeline.is_at_end:
            self._save_result()
        is_due = timeline.is_at_end or timeline.has_passed(args.eval_strategy, args.eval_steps)
        evaluates = asked.should_evaluate or (is_due and args.eval_strategy != "no")
        if timeline.is_between_batches or evaluates:
            saver.allow_interrupts()
        if not (evaluates and may_evaluate):
            return {}
        metrics = self._evaluation()
        is_best = self._best.offer(saver.folder, self.state.global_step, metrics)
        if self._callbacks.agree().should_save or (is_best and args.saves_checkpoints):
            self._save_checkpoint()
            saver.allow_interrupts()
        return metrics

    def _evaluation(self) -> Metrics:
        self._seed("evaluation")
        if metrics := self.evaluate():
            metrics = self._callbacks.evaluated(metrics)
            if self._reporter and self.state.global_step:  # Step 0 has no line of its own.
                self._reporter.evaluation(metrics)
            self._best.check(metrics)
        return metrics

    def _settle_result(self) -> None:
        """For a run that a callback stopped, or whose result is not its last step."""
        if not self._timeline.is_at_end:
            if self.args.saves_checkpoints:
                self._save_checkpoint()
            self._save_result()
        best = self.state.best_global_step
        if self.args.load_best_model_at_end and best not in (None, self.state.global_step):
            self._interrupts.hold()
            checkpoint = checkpoints.checkpoint_path(self._saver.folder, best)
            if damage := checkpoints.find_damage(checkpoint):
                raise ValueError(f"{damage}. The result is therefore the last step, not the best")
            self._saver.load(checkpoint, best)
            self._save_result()

    def _save_checkpoint(self) -> None:
        if self._saver.save():
            self._callbacks("on_save")
            if self.args.push_to_hub:
                self._hub.after_checkpoint(self._saver.folder, self.state.global_step)

    def _save_result(self) -> None:
        self._interrupts.hold()
        self._files.save_result(self._saver.folder, self._world)

    def _training_state(self) -> checkpoints.TrainingState:
        step = self.state.global_step
        return checkpoints.TrainingState(
            step, self._identity, self._settings, postponed=self._postponed, replaced=self._replaced
        )

    def _callback_context(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "processing_class": self.processing_class,
            "optimizer": self._optimizer.adamw,
            "lr_scheduler": self._optimizer.scheduler,
            "train_dataloader": None,
            "eval_dataloader": None,
        }

    # What a subclass supplies.

    @abstractmethod
    def _step(self) -> tuple[Metrics, list[dict[str, Any]]]:
        """Takes one optimizer step, and returns its metrics and any samples to record."""

    def _warm_up(self) -> None:
        """Does what only the first step would wait for, so that no estimate counts it."""

    def _wind_down(self) -> None:
        """Frees what was kept for a next step."""

    def _resume(self, checkpoint: Path) -> None:
        stored = checkpoints.read_state(checkpoint)
        check_resumable(checkpoint, stored, self._identity, self.state.max_steps, self._world.size)
        warn_of_changes(stored, self._settings)
        self._saver.start_from(checkpoint, stored.step)
        self._timeline.go_to(stored.step)
        self._postponed, self._replaced = stored.postponed, stored.replaced
        self._note_training()

    def _note_training(self) -> None:
        language_model(self.model).fp8lora_prompting = self._prompting
        self._files.record = replace(self._files.record, **asdict(self._prompting))

    # What a subclass calls.

    def _start_callbacks(self, callbacks: Sequence[Any] | None, given_args: Any) -> None:
        """The last thing in a subclass's `__init__`. Callbacks see the config that was given."""
        self._callbacks.given_args = given_args or self.args
        self._callbacks.add(callbacks or ())
        self._callbacks("on_init_end")

    def _apply_gradient(
        self, postponed: list[list[int]] | None = None, replaced: list[int] | None = None
    ) -> Metrics:
        norm = self._optimizer.clip_gradients()
        self._callbacks("on_pre_optimizer_step")
        self._interrupts.hold()  # Until this step is whole, and in the log.
        rate = self._optimizer.step()
        try:
            self._callbacks("on_optimizer_step")
        finally:  # The weights have changed, so the step counts.
            self._note_training()
            self._timeline.go_to(self.state.global_step + 1)
            self._postponed = self._postponed if postponed is None else postponed
            self._replaced = self._replaced if replaced is None else replaced
            self._optimizer.advance()
        return {"grad_norm": norm, "learning_rate": rate}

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
