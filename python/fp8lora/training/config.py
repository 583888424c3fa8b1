"""Settings common to every trainer. Names and meanings are transformers' and TRL's."""

import math
from dataclasses import dataclass, field, fields
from typing import Any


def option(default: Any, help: str, **limits: Any) -> Any:
    """A dataclass field that also describes its flag.

    `limits` are `choices`, or any of `at_least`, `above`, `at_most` and `below`. On the command
    line, `switch` maps true and false to choices, and `bare` is the value of a flag given alone.
    """
    metadata = {"help": help, **limits}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


_COMPARISONS = {
    "at_least": lambda value, limit: value >= limit,
    "above": lambda value, limit: value > limit,
    "at_most": lambda value, limit: value <= limit,
    "below": lambda value, limit: value < limit,
}


def check_limits(settings: Any) -> None:
    for spec in fields(settings):
        value, limits = getattr(settings, spec.name), spec.metadata
        if value is None:
            continue
        for item in value if isinstance(value, list) else [value]:
            if "choices" in limits and item not in limits["choices"]:
                raise ValueError(f"{spec.name} must be one of {limits['choices']}, not {item!r}")
        if isinstance(value, str) and not limits.keys().isdisjoint(_COMPARISONS):
            raise TypeError(f"{spec.name} must be a number, not the text {value!r}")
        for name, holds in _COMPARISONS.items():
            if name in limits and not (math.isfinite(value) and holds(value, limits[name])):
                wanted = f"{name.replace('_', ' ')} {limits[name]}"
                raise ValueError(f"{spec.name} must be {wanted}, not {value}")


def in_steps(amount: float, total: int) -> int:
    """As in transformers, an amount below 1 is a share of the run's `total` steps."""
    return math.ceil(amount * total if amount < 1 else amount)


@dataclass(kw_only=True)
class TrainingConfig:
    output_dir: str | None = option(None, "where the run is written; by default under outputs/")
    seed: int = option(42, "decides data order, sampling and dropout", at_least=0, below=2**32)

    max_steps: int = option(-1, "optimizer steps; -1 leaves it to num_train_epochs", at_least=-1)
    num_train_epochs: float = option(1.0, "passes over the data", above=0)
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
        switch={True: True, False: False},
    )

    learning_rate: float = option(1e-5, "AdamW's peak learning rate", at_least=0)
    lr_scheduler_type: str = option(
        "constant",
        "the learning rate after warm-up",
        choices=("constant", "constant_with_warmup", "linear", "cosine"),
    )
    warmup_steps: float = option(0, "steps of warm-up; below 1, a share of the run", at_least=0)
    weight_decay: float = option(0.0, "AdamW's decay, on matrices only", at_least=0)
    adam_beta1: float = option(0.9, "AdamW's first-moment decay", at_least=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's second-moment decay", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon", above=0)
    max_grad_norm: float = option(1.0, "the gradient's norm is clipped to it; 0: never", at_least=0)

    eval_steps: float = option(
        50, "steps between evaluations, or a share of the run; 0: first and last only", at_least=0
    )
    save_steps: float = option(
        50, "steps between checkpoints, or a share of the run; 0: none at all", at_least=0
    )
    save_total_limit: int | None = option(2, "checkpoints to keep; none: all", at_least=1)
    report_to: list[str] = option(
        [], "where else metrics go", choices=("none", "tensorboard", "wandb")
    )
    logging_steps: float = option(1, "steps between reports to report_to, or a share", above=0)
    run_name: str | None = option(None, "the run's name in Weights & Biases")
    disable_tqdm: bool = option(False, "hide the progress bar")

    def __post_init__(self) -> None:
        if self.output_dir is not None:
            self.output_dir = str(self.output_dir)
        names = self.report_to
        self.report_to = [names] if isinstance(names, str) else list(names or [])
        check_limits(self)
        for name in ("eval_steps", "save_steps", "logging_steps"):
            steps = getattr(self, name) or 0
            if steps > 1 and steps % 1:
                raise ValueError(f"{name} must be whole, or a share below 1, not {steps}")
            setattr(self, name, steps if steps % 1 else int(steps))
        if self.max_steps == 0:
            raise ValueError("max_steps must be at least 1, or -1 to use num_train_epochs, not 0")

    @property
    def sequences_per_rank(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps
