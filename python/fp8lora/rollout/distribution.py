"""The distribution that a `Sampling` describes, computed from logits."""

import math

import torch
from torch import Tensor

from fp8lora.rollout.protocol import Sampling


def truncates(sampling: Sampling) -> bool:
    return sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0


def kept_logits(logits: Tensor, sampling: Sampling) -> Tensor:
    """fp32 `[tokens, vocabulary]` after temperature, with -inf for each token that is dropped."""
    logits = logits.float() / sampling.temperature
    if sampling.min_p > 0:  # First, as in vLLM.
        lowest_kept = logits.amax(-1, keepdim=True) + math.log(sampling.min_p)
        logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
    if 0 < sampling.top_k < logits.shape[-1]:
        lowest_kept = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
    if sampling.top_p < 1:
        # Stable, and added in fp64, so that the cut does not move with the number of rows.
        ordered, order = logits.sort(descending=True, stable=True)
        weights = (ordered - ordered[:, :1]).exp_()
        through = weights.cumsum(-1, dtype=torch.float64)
        dropped = through - weights >= sampling.top_p * through[:, -1:]
        logits = logits.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)
    return logits


def log_kept_mass(logits: Tensor, tokens: Tensor, sampling: Sampling) -> Tensor:
    """What to subtract from the full distribution's log-probs to get the truncated one's.

    The sampled `tokens` count as kept. Rounding can put one just outside our own nucleus, and its
    log-prob should then be close to the sampler's rather than -inf.
    """
    tempered = logits.float() / sampling.temperature
    index = tokens[:, None]
    kept = kept_logits(logits, sampling).scatter(-1, index, tempered.gather(-1, index))
    return kept.logsumexp(-1) - tempered.logsumexp(-1)
