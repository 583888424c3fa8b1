"""The plain-PyTorch definition of the fused ops: fp32 inside, rounded once at the end."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * _inverse_rms(x, eps) * weight.float()


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, d_normed = x.float(), dy.float() * weight.float()
    inverse_rms = _inverse_rms(x, eps)
    along_x = (d_normed * x).mean(-1, keepdim=True) * inverse_rms.square()
    return inverse_rms * (d_normed - x * along_x)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.silu(gate) * up


def swiglu_backward(dy: Tensor, gate_up: Tensor) -> Tensor:
    dy, (gate, up) = dy.float(), gate_up.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    return torch.cat([dy * up * sigmoid * (1 + gate * (1 - sigmoid)), dy * gate * sigmoid], dim=-1)


def _quarter_turn(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def norm_rotary(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    """`x` is `[batch, length, heads, dim]`; `cos` and `sin` are `[batch or 1, length, dim]`."""
    x = x.float() if weight is None else rms_norm(x, weight, eps)
    return x * cos[:, :, None] + _quarter_turn(x) * sin[:, :, None]


def norm_rotary_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float
) -> Tensor:
    dy = dy.float()
    dx = dy * cos[:, :, None] - _quarter_turn(dy * sin[:, :, None])
    return dx if weight is None else rms_norm_backward(dx, x, weight, eps)


def chosen_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return -F.cross_entropy(logits.float() / temperature, targets, reduction="none")


def entropy(logits: Tensor, temperature: float) -> Tensor:
    return torch.special.entr((logits.float() / temperature).softmax(-1)).sum(-1)


def logprobs_gradient(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The gradient of each target's log-prob with respect to its own row of logits."""
    gradient = -(logits.float() / temperature).softmax(-1)
    gradient.scatter_add_(1, targets[:, None], torch.ones_like(gradient[:, :1]))
    return gradient / temperature
