"""The wide stages of gated residual streams, each one pass, and their plain-PyTorch definitions.

A token has a `number` of streams side by side, `[tokens, number * hidden]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.backend import packed
from fp8lora.ops.elementwise import fused_reference as reference
from fp8lora.ops.elementwise.stages import use_row_kernel
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.general import write

_PLAIN = Quantization()


class Streams(NamedTuple):
    """`weight`, `eps` and `offset` are those of a norm that takes each stream alone."""

    number: int
    weight: Tensor
    eps: float
    offset: float

    def norm(self, x: Tensor, quantization: Quantization) -> Operand:
        y = quantization.allocate(x.new_empty(*x.shape))
        if self._use_kernel(x, quantization):
            outputs = y.value, *quantization.launch_arguments(y)
            torch.ops._fp8lora.norm_streams.default(packed(x), *self._launch_arguments(), *outputs)
        else:
            quantization.write(y, _norm, x, *self)
        return y

    def norm_backward(
        self, dy: Tensor, d_mixed: Tensor, gates: Tensor, x: Tensor, d_total: Tensor
    ) -> Tensor:
        """The whole gradient of `x`. That of its norm is `dy`, plus what comes back through `mix`.
        `d_total` went around both."""
        inputs, dx = (dy, d_mixed, gates, x, d_total), x.new_empty(*x.shape)
        if self._use_kernel(x):
            arguments = *map(packed, inputs), *self._launch_arguments()
            torch.ops._fp8lora.norm_streams_backward.default(*arguments, dx)
        else:
            write(dx, _norm_backward, *inputs, *self)
        return dx

    def mix(self, gates: Tensor, normed: Tensor) -> Tensor:
        """The mean over the streams of `sigmoid(gates) * normed`."""
        y = normed.new_empty(len(normed), normed.shape[1] // self.number)
        if self._use_kernel(normed):
            torch.ops._fp8lora.mix_streams.default(packed(gates), packed(normed), self.number, y)
        else:
            write(y, _mix, gates, normed, self.number)
        return y

    def mix_backward(
        self, dy: Tensor, gates: Tensor, normed: Tensor, quantization: Quantization
    ) -> Operand:
        """The gradient of `gates`."""
        inputs, d_gates = (dy, gates, normed), quantization.allocate(gates.new_empty(*gates.shape))
        if self._use_kernel(normed, quantization):
            outputs = d_gates.value, *quantization.launch_arguments(d_gates)
            arguments = *map(packed, inputs), self.number
            torch.ops._fp8lora.mix_streams_backward.default(*arguments, *outputs)
        else:
            quantization.write(d_gates, _mix_backward, *inputs, self.number)
        return d_gates

    def inject(self, x: Tensor, update: Tensor, logits: Tensor) -> Tensor:
        """Each stream, plus `update [tokens, hidden]` times `2 * sigmoid(its logit / number)`."""
        inputs, y = (x, update, logits), x.new_empty(*x.shape)
        if self._use_kernel(x):
            torch.ops._fp8lora.inject.default(*map(packed, inputs), self.number, y)
        else:
            write(y, _inject, *inputs, self.number)
        return y

    def inject_backward(self, dy: Tensor, update: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `update` and of `logits`."""
        inputs = dy, update, logits
        results = update.new_empty(*update.shape), logits.new_empty(*logits.shape)
        if self._use_kernel(dy):
            torch.ops._fp8lora.inject_backward.default(*map(packed, inputs), self.number, *results)
        else:
            write(results[0], _update_gradient, dy, logits, self.number)
            write(results[1], _logits_gradient, *inputs, self.number)
        return results

    def _launch_arguments(self) -> tuple:
        return self.number, packed(self.weight), self.eps, self.offset

    def _use_kernel(self, x: Tensor, quantization: Quantization = _PLAIN) -> bool:
        """The norm's backward holds a row in fp32."""
        fits = x.shape[1] % (8 * self.number) == 0 and _PLAIN.has_kernel(x.shape[1], torch.float32)
        return use_row_kernel(x, quantization, fits)


def _apart(x: Tensor, number: int) -> Tensor:
    return x.float().unflatten(-1, (number, -1))


def _norm(x: Tensor, number: int, weight: Tensor, eps: float, offset: float) -> Tensor:
    return reference.rms_norm(_apart(x, number), _apart(weight, number), eps, offset).flatten(1)


def _norm_backward(
    dy: Tensor,
    d_mixed: Tensor,
    gates: Tensor,
    x: Tensor,
    d_total: Tensor,
    number: int,
    weight: Tensor,
    *settings: float,
) -> Tensor:
    dy, gates, x, weight = (_apart(wide, number) for wide in (dy, gates, x, weight))
    d_normed = dy + _apart(d_mixed, 1) / number * gates.sigmoid()
    return reference.rms_norm_backward(d_normed, x, weight, *settings).flatten(1) + d_total


def _mix(gates: Tensor, normed: Tensor, number: int) -> Tensor:
    return (_apart(gates, number).sigmoid() * _apart(normed, number)).mean(1)


def _mix_backward(dy: Tensor, gates: Tensor, normed: Tensor, number: int) -> Tensor:
    opening = _apart(gates, number).sigmoid()
    return (_apart(dy, 1) / number * _apart(normed, number) * opening * (1 - opening)).flatten(1)


def _shares(logits: Tensor, number: int) -> Tensor:
    return 2 * (_apart(logits, number) / number).sigmoid()


def _inject(x: Tensor, update: Tensor, logits: Tensor, number: int) -> Tensor:
    return x + (_shares(logits, number) * _apart(update, 1)).flatten(1)


def _update_gradient(dy: Tensor, logits: Tensor, number: int) -> Tensor:
    return (_shares(logits, number) * _apart(dy, number)).sum(1)


def _logits_gradient(dy: Tensor, update: Tensor, logits: Tensor, number: int) -> Tensor:
    shares = _shares(logits, number).flatten(1)
    return (_apart(dy, number) * _apart(update, 1)).sum(2) * shares * (1 - shares / 2) / number
