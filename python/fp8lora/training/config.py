"""Settings common to every trainer. Names and meanings are transformers' and TRL's."""

import json
import math
import os
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import SchedulerType, get_scheduler
from transformers.integrations import INTEGRATION_TO_CALLBACK

from fp8lora.guards.options import Options, option

# Those two follow a metric, and so have a state of their own.
SCHEDULES = tuple(s.value for s in SchedulerType if s not in ("reduce_lr_on_plateau", "greedy"))


def in_steps(amount: float, total: int) -> int:
    """As in transformers, an amount below 1 is a share of the run's `total` steps."""
    return math.ceil(amount * total if amount < 1 else amount)


class _Secrets(Options):
    """Settings that are not fields, since those are stored and reported."""

    model_init_kwargs: dict[str, Any] | None = None  # It may hold a token.
    hub_token: str | None = None


@dataclass(kw_only=True)
class TrainingConfig(_Secrets):
    headline: ClassVar[str] = "loss"  # The metric that a run is judged by.

    output_dir: str | None = option(None, "where the run is written; by default under outputs/")
    seed: int = option(42, "decides data order, sampling and dropout", at_least=0, below=2**32)

    max_steps: int = option(-1, "optimizer steps; -1 leaves it to num_train_epochs", at_least=-1)
    num_train_epochs: float = option(
        1.0, "passes over the data", above=0, below=2**32, switch={None: 1}
    )
    shuffle_dataset: bool = option(True, "draw a new order of rows for each epoch")
    chat_template_kwargs: dict[str, Any] | None = option(None, "passed to the chat template")

    per_device_train_batch_size: int = option(8, "sequences in one pass, at most", at_least=1)
    gradient_accumulation_steps: int = option(1, "such batches in one step", at_least=1)
    max_tokens_per_pass: int = option(
        8192, "a batch with more tokens is split further; the gradient is the same", at_least=1
    )
    gradient_checkpointing: bool | str = option(
        "auto",
        "recompute every layer in the backward pass; auto: as many as memory demands",
        choices=("auto", True, False),
    )

    learning_rate: float = option(1e-5, "AdamW's peak learning rate", at_least=0)
    lr_scheduler_type: str = option("constant", "the rate after warm-up", choices=SCHEDULES)
    lr_scheduler_kwargs: dict[str, Any] | None = option(None, "passed to that schedule")
    warmup_steps: float = option(0, "steps of warm-up; below 1, a share of the run", at_least=0)
    warmup_ratio: float | None = option(
        None, "that share, if warmup_steps is 0", at_least=0, at_most=1
    )
    weight_decay: float = option(0.0, "AdamW's decay, on matrices only", at_least=0)
    adam_beta1: float = option(0.9, "AdamW's first-moment decay", at_least=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's second-moment decay", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon", above=0)
    max_grad_norm: float = option(
        1.0, "the gradient's norm is clipped to it; 0: never", at_least=0, switch={None: 0}
    )
    router_aux_loss_coef: float | None = option(
        None, "the weight of the experts' balancing loss; none: as the model's config", at_least=0
    )

    eval_strategy: str = option("steps", "when to evaluate", choices=("steps", "epoch", "no"))
    eval_on_start: bool | None = option(
        None, "evaluate before the first step; none: unless eval_strategy is no"
    )
    eval_steps: float = option(
        50,
        "steps between evaluations, or a share of the run; 0: first and last only",
        at_least=0,
        switch={None: 0},
    )
    save_strategy: str = option(
        "steps", "when to write a checkpoint", choices=("steps", "epoch", "best", "no")
    )
    save_steps: float = option(
        50,
        "steps between checkpoints, or a share of the run; 0: none at all",
        at_least=0,
        switch={None: 50},
    )
    save_total_limit: int | None = option(2, "checkpoints to keep; none: all", at_least=1)
    metric_for_best_model: str | None = option(
        None, "the held-out metric whose best checkpoint is kept, such as reward or loss"
    )
    greater_is_better: bool | None = option(None, "of that metric; none: unless it is a loss")
    load_best_model_at_end: bool = option(False, "make that checkpoint the run's result")
    report_to: list[str] = option(
        [], "where else metrics go", choices=("none", "all", *INTEGRATION_TO_CALLBACK)
    )
    logging_steps: float = option(
        1, "steps between reports to report_to, or a share", above=0, switch={None: 1}
    )
    run_name: str | None = option(None, "the run's name in those trackers")
    project: str = option("huggingface", "its project in Trackio")
    trackio_space_id: str | None = option(None, "a Space for Trackio; none: it stays local")
    disable_tqdm: bool = option(False, "hide the progress bar")

    push_to_hub: bool = option(False, "upload the model to the Hugging Face Hub")
    hub_model_id: str | None = option(None, "its repository; none: the output folder's name")
    hub_private_repo: bool | None = option(None, "of a new one; none: as the account's default")
    hub_revision: str | None = option(None, "the branch that is pushed to; none: main")
    hub_strategy: str = option(
        "every_save",
        "what is pushed at a checkpoint: nothing, the model, or that checkpoint too",
        choices=("end", "every_save", "checkpoint", "all_checkpoints"),
    )
    hub_always_push: bool = option(False, "push even while an earlier upload is under way")

    ddp_timeout: float | None = option(
        None,
        "seconds that a rank waits for the others; none: as the process group, or 1800",
        at_least=1,
        at_most=2**31,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.output_dir = self.output_dir and os.path.expanduser(self.output_dir)
        for name in ("eval_steps", "save_steps", "logging_steps"):
            steps = getattr(self, name)
            if steps > 1 and steps % 1:
                raise ValueError(f"{name} must be whole, or a share below 1, not {steps}")
            setattr(self, name, steps if steps % 1 else int(steps))
        if self.max_steps == 0:
            raise ValueError("max_steps must be at least 1, or -1 to use num_train_epochs, not 0")
        # Refuses the schedule's options before a model is loaded.
        self.scheduler(torch.optim.SGD([torch.zeros(1)]), done=0, total=1000)
        if self.load_best_model_at_end or self.save_strategy == "best":
            self.metric_for_best_model = self.metric_for_best_model or self.headline
            if not self.saves_checkpoints or self.eval_strategy == "no":
                raise ValueError("keeping the best model needs both evaluations and checkpoints")
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")

    def scheduler(self, optimizer: torch.optim.Optimizer, *, done: int, total: int) -> LambdaLR:
        """One that drives `optimizer`, from after `done` of `total` steps."""
        warmup = in_steps(self.warmup_steps, total) or math.ceil((self.warmup_ratio or 0) * total)
        name, options, peak = self.lr_scheduler_type, self.lr_scheduler_kwargs, self.learning_rate
        warm_name = "constant_with_warmup" if name == "constant" else name
        placeholder = torch.optim.SGD([torch.zeros(1)], lr=peak)
        end = max(total, warmup + 1)  # Some divide by the steps that follow the warm-up.
        try:
            [factor] = get_scheduler(warm_name, placeholder, warmup, end, options).lr_lambdas
            for step in (warmup, end - 1, end):  # A bad option may show only late in the run.
                factor(step)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise ValueError(
                f"learning_rate and lr_scheduler_kwargs do not suit the {name} schedule: {error}"
            ) from None
        for group in optimizer.param_groups:
            group["initial_lr"] = peak
        # Past the end, the rate stays as it was there.
        return LambdaLR(optimizer, lambda step: factor(min(step, end)), last_epoch=done - 1)

    @property
    def saves_checkpoints(self) -> bool:
        return (
            bool(self.save_steps) if self.save_strategy == "steps" else self.save_strategy != "no"
        )

    @property
    def sequences_per_rank(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    # transformers' callbacks report a config through these.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def to_sanitized_dict(self) -> dict[str, Any]:
        return {k: v if isinstance(v, int | float) else str(v) for k, v in self.to_dict().items()}
