"""transformers' learning-rate schedules, as functions of the step."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_scheduler

# transformers' others follow a metric, and so have a state of their own.
SCHEDULES = (
    *("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts"),
    *("cosine_with_min_lr", "cosine_warmup_with_min_lr", "polynomial", "inverse_sqrt"),
    "warmup_stable_decay",
)


def scheduler_at(
    name: str, options: dict[str, Any] | None, peak: float, *, warmup: int, done: int, total: int
) -> LambdaLR:
    """The scheduler after `done` of `total` steps. It drives no real optimizer."""
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=peak)
    warm_name = "constant_with_warmup" if name == "constant" else name
    try:
        factors = get_scheduler(warm_name, placeholder, warmup, total, options).lr_lambdas
    except (TypeError, ValueError) as error:
        raise ValueError(f"lr_scheduler_kwargs do not suit the {name} schedule: {error}") from None
    return LambdaLR(placeholder, factors, last_epoch=min(done, max(total, warmup)) - 1)
