"""Samples a token from each row of logits. It depends on the row's seed and position alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import aligned, packed, use_kernel
from fp8lora.ops.elementwise.fused_reference import capped, chosen_logprobs

_THREADS, _VECTOR = 1024, 8  # The kernel deals logits out to its threads, a vector to each in turn.


def draw(
    logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The tokens, and the fp32 log-probs that `torch.ops.fp8lora.logprobs_and_entropy` gives them.

    A logit of minus infinity is never drawn, whatever the `cap`.
    """
    if not use_kernel(logits.device, logits.dtype == torch.bfloat16, "sampling in this dtype"):
        logits = capped(logits, cap).masked_fill(logits.isneginf(), -torch.inf)
        tokens = reference(logits, seeds, positions, temperature)
        return tokens, chosen_logprobs(logits, tokens, temperature)
    tokens, chosen = (
        seeds.new_empty(len(logits)),
        logits.new_empty(len(logits), dtype=torch.float32),
    )
    inputs = aligned(logits), packed(seeds), packed(positions)
    torch.ops._fp8lora.draw.default(*inputs, temperature, cap, tokens, chosen)
    return tokens, chosen


def reference(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float) -> Tensor:
    """A race among the threads, by the weight of their logits, and then among the winner's."""
    rows, vocabulary = logits.shape
    weights = ((logits.float() - logits.amax(-1, keepdim=True)) / temperature).exp()
    weights = F.pad(weights, (0, -vocabulary % (_THREADS * _VECTOR)))
    columns = torch.arange(weights.shape[1], device=logits.device).view(-1, _THREADS, _VECTOR)
    columns = columns.transpose(0, 1).flatten(1)  # each thread's
    keys = _mix(_mix(seeds) + positions)[:, None]
    threads = ~torch.arange(_THREADS, device=logits.device)
    own = columns[_winners(weights[:, columns].sum(-1), keys, threads)]
    return own[range(rows), _winners(weights.gather(1, own), keys, own)]


def _winners(weights: Tensor, keys: Tensor, runners: Tensor) -> Tensor:
    bits = _shifted(_mix(keys + runners * (0x9E3779B97F4A7C15 - 2**64)), 32)
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return (weights / -(-uniform).log1p()).argmax(-1)


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finalizer."""
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """As if `x` had no sign."""
    return x >> bits & (2 ** (64 - bits) - 1)
