"""The clipped policy loss, on flat runs of tokens with no padding."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.grpo.config import GRPOConfig
from fp8lora.ops.ordered import sum_by_owner, take_rows

_CISPO_CAP = 5.0  # TRL's.


@dataclass(frozen=True)
class Completions:
    """What the loss needs to know of one pass, apart from the policy's log-probs."""

    owners: Tensor  # [tokens]: the completion that each belongs to
    lengths: Tensor  # [completions]
    advantages: Tensor  # [completions]
    token_weights: Tensor  # [completions]: see `token_weight`
    old_logprobs: Tensor  # [tokens]: under the policy that was sampled
    sampler_log_ratios: Tensor  # [tokens]: that policy in the trainer, over the sampler's
    reference_logprobs: Tensor | None = None  # [tokens]: under the starting policy


class Loss(NamedTuple):
    value: Tensor  # This pass's part of the step's loss.
    kl: Tensor  # Summed over tokens.
    clipped: Tensor  # A count of tokens.
    sampler_weight: Tensor  # Summed over tokens.


def token_weight(args: GRPOConfig, length: int, completions: int, tokens: int) -> float:
    """The share of the step's loss that one token of a completion has.

    `completions` and `tokens` are totals over the whole step and all ranks. That makes the loss a
    plain sum, which comes out the same however the step is split.
    """
    if args.loss_type == "grpo":
        return 1 / (completions * length)
    if args.loss_type == "dr_grpo":
        assert args.max_completion_length  # the config refuses None for this loss
        return 1 / (completions * args.max_completion_length)
    return 1 / max(tokens, 1)


def policy_loss(logprobs: Tensor, batch: Completions, args: GRPOConfig) -> Loss:
    log_ratios = logprobs - batch.old_logprobs
    if args.importance_sampling_level == "sequence":
        ratios = take_rows((_sums(log_ratios, batch) / batch.lengths).exp(), batch.owners)
    else:
        ratios = log_ratios.exp()

    advantages = batch.advantages[batch.owners]
    if args.loss_type == "cispo":
        # The ratio is capped as a weight, so a token keeps its gradient however far it has moved.
        cap = _CISPO_CAP if args.epsilon_high is None else args.epsilon_high
        losses = -ratios.detach().clamp(max=cap) * advantages * logprobs
        is_clipped = (ratios > cap) & (advantages > 0)
    else:
        high = args.epsilon if args.epsilon_high is None else args.epsilon_high
        gains = ratios * advantages
        clipped_gains = ratios.clamp(1 - args.epsilon, 1 + high) * advantages
        losses, is_clipped = -torch.minimum(gains, clipped_gains), clipped_gains < gains
    corrections = sampler_weights(batch, args)
    losses = losses * corrections

    kl = torch.zeros_like(losses)
    if batch.reference_logprobs is not None:
        kl = k3(batch.reference_logprobs - logprobs)
        if args.use_bias_correction_kl:
            kl = kl * log_ratios.exp()
        losses = losses + args.beta * kl

    value = (losses * batch.token_weights[batch.owners]).sum()
    return Loss(value, kl.detach().sum(), is_clipped.sum(), corrections.sum())


def sampler_weights(batch: Completions, args: GRPOConfig) -> Tensor:
    """`[tokens]`: the correction for having sampled from not quite the trainer's policy."""
    log_ratios = batch.sampler_log_ratios
    if not args.vllm_importance_sampling_correction:
        return torch.ones_like(log_ratios)
    level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
    if level == "sequence":
        log_ratios = _sums(log_ratios, batch)[batch.owners]
    weights = log_ratios.exp()
    low, high = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    bounded = weights.clamp(low, high)
    return bounded if treatment == "truncate" else torch.where(bounded == weights, weights, 0.0)


def _sums(values: Tensor, batch: Completions) -> Tensor:
    """`[tokens]` to `[completions]`."""
    return sum_by_owner(values, batch.owners, len(batch.lengths))


def k3(log_ratios: Tensor) -> Tensor:
    """Estimates KL(q || p) from log(p / q) at tokens drawn from q. Never negative."""
    return log_ratios.expm1() - log_ratios
