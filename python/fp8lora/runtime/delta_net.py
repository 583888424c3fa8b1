"""A gated delta net, up to its delta rule."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..ops.convolution import convolve, convolve_backward
from ..ops.quantize import Quantization
from .parts import Linear, NoNorm, Norm
from .sublayer import Tape


class _Saved(NamedTuple):
    stream: Tensor
    normed: Tensor
    projected: Tensor


@dataclass(frozen=True)
class DeltaNetInput:
    """Norm, projection and convolution: from `(stream,)` to `(qkv, normed, stream, gates)`."""

    norm: Norm | NoNorm
    qkv_gates: Linear
    taps: Tensor  # [channels, 1, taps]
    head_dim: int  # of the gates
    segments: Any = None  # each call's own
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor], tape: Tape) -> tuple[Tensor, ...]:
        (stream,) = inputs
        normed = self.norm.forward(stream, self.qkv_gates.input_quantization)
        projected = self.qkv_gates.forward(normed, tape)
        tape.save(_Saved(stream, normed.value, projected))
        gates = projected[:, len(self.taps) :].unflatten(1, (-1, self.head_dim))
        return convolve(projected, self.taps[:, 0], self.segments), normed.value, stream, gates

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None]:
        d_qkv, d_normed, d_stream, d_gates = gradient
        stream, normed, projected = tape.take(_Saved)
        wanted = self.qkv_gates.projection.gradient_quantization
        d_projected = convolve_backward(
            d_qkv, d_gates.flatten(1), projected, self.taps[:, 0], self.segments, wanted
        )
        self.qkv_gates.adapter_backward(d_projected, tape, lambda: normed)
        if not tape.needs_input_gradient:
            return (None,)
        d_normed = self.qkv_gates.input_backward(d_projected, tape).add_(d_normed)
        return (self.norm.backward(d_normed, stream, d_stream, quantization).value,)
