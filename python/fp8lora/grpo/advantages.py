"""How much better each completion is than the others of its prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor

_EPSILON = 1e-4  # TRL's, so that the two agree.
_LARGEST = 1e150  # Beyond it the deviation overflows, and every advantage would be 0.


def group_advantages(
    rewards: Tensor | Sequence[float], num_generations: int, scale_rewards: str | bool = "group"
) -> Tensor:
    """Each reward less its group's mean, over a standard deviation.

    `rewards` is 1-D, one group after another. `scale_rewards` takes the deviation of the `"group"`,
    of the whole `"batch"`, or `"none"`. NaN means no reward: it is left out of every mean and
    deviation, and its advantage is 0.
    """
    if isinstance(scale_rewards, bool):
        scale_rewards = "group" if scale_rewards else "none"
    if scale_rewards not in ("group", "batch", "none"):
        raise ValueError(f"scale_rewards must be 'group', 'batch' or 'none', not {scale_rewards!r}")
    exact = torch.as_tensor(rewards, dtype=torch.float64)
    if exact.ndim != 1 or num_generations < 1 or len(exact) % num_generations:
        raise ValueError(
            f"rewards must be 1-D with a multiple of num_generations = {num_generations} entries, "
            f"but its shape is {list(exact.shape)}"
        )
    if (is_too_large := exact.abs() > _LARGEST).any():
        at = int(is_too_large.nonzero()[0])
        raise ValueError(f"rewards[{at}] is {exact[at]:g}, and must be within ±{_LARGEST:g}")

    advantages, deviation = _centre(exact.reshape(-1, num_generations))
    if scale_rewards == "batch" and len(exact):
        _, deviation = _centre(exact[None])
    if scale_rewards != "none":
        advantages = advantages / (deviation + _EPSILON)
    is_double = isinstance(rewards, Tensor) and rewards.dtype == torch.float64
    return advantages.flatten().to(torch.float64 if is_double else torch.float32)


def _centre(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each row less its mean, with 0 for NaN, and the row's sample standard deviation."""
    present = ~groups.isnan()
    # The mean of equal numbers can be off by a rounding. The mean of their differences cannot.
    shifted = groups - groups.nan_to_num(nan=-torch.inf).amax(-1, keepdim=True)
    centred = torch.where(present, shifted - shifted.nanmean(-1, keepdim=True), 0.0)
    degrees = (present.sum(-1, keepdim=True) - 1).clamp(min=1)
    return centred, (centred.square().sum(-1, keepdim=True) / degrees).sqrt()
