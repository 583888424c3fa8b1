"""From a router's logits to each token's experts and their weights."""

import torch
from torch import Tensor

from fp8lora.ops.backend import packed, use_kernel

_MAX_KERNEL_CHOICES = 32  # a lane for each


def _use_kernel(logits: Tensor, choices: int) -> bool:
    tuned = choices <= _MAX_KERNEL_CHOICES and logits.dtype in (torch.bfloat16, torch.float32)
    return len(logits) > 0 and use_kernel(logits.device, tuned, "a router of this dtype or top-k")


def reference(logits: Tensor, choices: int, is_normalized: bool) -> tuple[Tensor, Tensor]:
    # Ties are common in bf16, and `topk` does not say how it breaks them.
    ranked, order = logits.float().sort(dim=1, descending=True, stable=True)
    weights = (ranked[:, :choices] if is_normalized else ranked).softmax(1)
    return order[:, :choices].contiguous(), weights[:, :choices].contiguous()


def reference_backward(
    d_weights: Tensor, logits: Tensor, chosen: Tensor, weights: Tensor, is_normalized: bool
) -> Tensor:
    d_logits, terms = weights.new_zeros(logits.shape), d_weights * weights
    total = terms.sum(1, keepdim=True)
    if is_normalized:
        return d_logits.scatter_(1, chosen, terms.addcmul_(weights, total, value=-1))
    shares = logits.softmax(1, dtype=torch.float32)
    return d_logits.scatter_(1, chosen, terms).addcmul_(shares, total, value=-1)


def choose(logits: Tensor, choices: int, is_normalized: bool) -> tuple[Tensor, Tensor]:
    """The experts with the largest logits, and their softmax in fp32, each `[tokens, choices]`.

    A tie goes to the lower expert. If `is_normalized`, the softmax is over the chosen alone.
    """
    tokens, experts = logits.shape
    if choices > experts:
        raise ValueError(f"a router cannot choose {choices} of {experts} experts")
    if not _use_kernel(logits, choices):
        return reference(logits, choices, is_normalized)
    chosen = logits.new_empty(tokens, choices, dtype=torch.int64)
    weights = logits.new_empty(tokens, choices, dtype=torch.float32)
    torch.ops._fp8lora.choose.default(logits, is_normalized, chosen, weights)
    return chosen, weights


def choose_backward(
    d_weights: Tensor, logits: Tensor, chosen: Tensor, weights: Tensor, is_normalized: bool
) -> Tensor:
    """The logits' gradient, in fp32."""
    if not _use_kernel(logits, chosen.shape[1]):
        return reference_backward(d_weights, logits, chosen, weights, is_normalized)
    d_logits = weights.new_empty(logits.shape)
    inputs = packed(d_weights), logits, is_normalized, packed(chosen), packed(weights)
    torch.ops._fp8lora.choose_backward.default(*inputs, d_logits)
    return d_logits
