"""The plain-PyTorch definition of the fused ops: fp32 inside, rounded once at the end."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    """`x * sigmoid(linear * x + cubic * x**3)`."""

    linear: float
    cubic: float

    def opening(self, x: Tensor) -> Tensor:
        return (x * (self.linear + self.cubic * x * x)).sigmoid()

    def slope(self, x: Tensor) -> Tensor:
        opening = self.opening(x)
        return opening * (1 + x * (1 - opening) * (self.linear + 3 * self.cubic * x * x))


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    x = x.float()
    return x * _inverse_rms(x, eps) * (weight.float() + offset)


def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> Tensor:
    x, d_normed = x.float(), dy.float() * (weight.float() + offset)
    inverse_rms = _inverse_rms(x, eps)
    along_x = (d_normed * x).mean(-1, keepdim=True) * inverse_rms.square()
    return inverse_rms * (d_normed - x * along_x)


def swiglu(gate_up: Tensor, activation: Activation = SILU) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return gate * activation.opening(gate) * up


def swiglu_backward(dy: Tensor, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
    dy, (gate, up) = dy.float(), gate_up.float().chunk(2, dim=-1)
    return torch.cat([dy * up * activation.slope(gate), dy * gate * activation.opening(gate)], -1)


def _quarter_turn(x: Tensor) -> Tensor:
    first, second = x.tensor_split(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def norm_rotary(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float = 0.0,
    scale: Tensor | None = None,
) -> Tensor:
    """`x` is `[batch, length, heads, dim]`. The norm takes each head, or all of them if `weight`
    is that wide. `cos` and `sin` are `[batch or 1, length, n]`, and turn a head's first n values.
    """
    if weight is not None:
        x = rms_norm(x.reshape(-1, len(weight)), weight, eps, offset).view(x.shape)
    x = x.float() if scale is None else x.float() * scale[:, :, None, None]
    turned, rest = x.tensor_split([cos.shape[2]], dim=3)
    return torch.cat([turned * cos[:, :, None] + _quarter_turn(turned) * sin[:, :, None], rest], 3)


def norm_rotary_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float = 0.0,
    scale: Tensor | None = None,
) -> Tensor:
    dy = dy.float() if scale is None else dy.float() * scale[:, :, None, None]
    turned, rest = dy.tensor_split([cos.shape[2]], dim=3)
    dx = torch.cat([turned * cos[:, :, None] - _quarter_turn(turned * sin[:, :, None]), rest], 3)
    if weight is None:
        return dx
    rows = -1, len(weight)
    return rms_norm_backward(dx.reshape(rows), x.reshape(rows), weight, eps, offset).view(x.shape)


def gate_heads(
    x: Tensor, gates: Tensor, weight: Tensor | None, eps: float, is_silu: bool
) -> Tensor:
    """`gates` is `[tokens, heads, dim]`, and `x` and the result have its heads side by side."""
    x = x.view(gates.shape).float()
    x = x if weight is None else rms_norm(x, weight, eps)
    return (x * (F.silu if is_silu else torch.sigmoid)(gates.float())).flatten(1)


def gate_heads_backward(
    dy: Tensor, x: Tensor, gates: Tensor, weight: Tensor | None, eps: float, is_silu: bool
) -> Tensor:
    """The gradients of `x` and of `gates`, stacked."""
    dy, x, gates = dy.view(gates.shape).float(), x.view(gates.shape).float(), gates.float()
    opening = gates.sigmoid()
    dx = dy * (gates * opening if is_silu else opening)
    d_gates = dy * (SILU.slope(gates) if is_silu else opening * (1 - opening))
    if weight is None:
        return torch.stack([dx, d_gates * x])
    return torch.stack([rms_norm_backward(dx, x, weight, eps), d_gates * rms_norm(x, weight, eps)])


def capped(logits: Tensor, cap: float) -> Tensor:
    return cap * (logits.float() / cap).tanh() if cap else logits.float()


def chosen_logprobs(
    logits: Tensor, targets: Tensor, temperature: float, cap: float = 0.0
) -> Tensor:
    return -F.cross_entropy(capped(logits, cap) / temperature, targets, reduction="none")


def entropy(logits: Tensor, temperature: float, cap: float = 0.0) -> Tensor:
    """Not by `softmax`, whose running sum on a CPU drops a large vocabulary's small terms."""
    scaled = capped(logits, cap) / temperature
    return torch.special.entr((scaled - scaled.logsumexp(-1, keepdim=True)).exp()).sum(-1)


def logprobs_gradient(
    logits: Tensor, targets: Tensor, temperature: float, cap: float = 0.0
) -> Tensor:
    """The gradient of each target's log-prob with respect to its own row of logits."""
    gradient = -(capped(logits, cap) / temperature).softmax(-1)
    gradient.scatter_add_(1, targets[:, None], torch.ones_like(gradient[:, :1]))
    return gradient / temperature * (1 - (capped(logits, cap) / cap).square() if cap else 1)
