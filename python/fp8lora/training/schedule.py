"""transformers' learning-rate schedules, as functions of the step."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import get_scheduler

# transformers' others follow a metric, and so have a state of their own.
SCHEDULES = (
    *("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts"),
    *("cosine_with_min_lr", "cosine_warmup_with_min_lr", "polynomial", "inverse_sqrt"),
    "warmup_stable_decay",
)


def rate_factor(
    name: str, options: dict[str, Any] | None, peak: float, *, warmup: int, total: int
) -> Callable[[int], float]:
    """The share of `peak` after a number of steps. Past the run's end it stays as it was there."""
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=peak)
    warm_name = "constant_with_warmup" if name == "constant" else name
    try:
        [factor] = get_scheduler(warm_name, placeholder, warmup, total, options).lr_lambdas
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(
            f"learning_rate and lr_scheduler_kwargs do not suit the {name} schedule: {error}"
        ) from None
    return lambda done: factor(min(done, max(total, warmup)))
