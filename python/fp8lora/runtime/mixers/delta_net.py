"""A gated delta net, up to its delta rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fp8lora.ops.backend import cast
from fp8lora.ops.delta.convolution import convolve, convolve_backward
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.runtime.parts import Linear, NarrowLinear, NoNorm, Norm
from fp8lora.runtime.sublayer import Tape


class _Saved(NamedTuple):
    stream: Tensor
    normed: Tensor
    projected: Tensor
    low: Tensor | None  # of the small gates' adapters


@dataclass(frozen=True)
class DeltaNetInput:
    """Norm, projections and convolution: from `(stream,)` to `(q, k, v, small, stream, gates)`.

    `small` is the logits of the `small_gates`, or without those, their input.
    """

    norm: Norm | NoNorm
    qkv_gates: Linear
    small_gates: NarrowLinear | None  # they set the rule's decay and its strength
    taps: Tensor  # [channels, 1, taps]
    widths: Sequence[int]  # of q, k and v
    head_dim: int  # of the gates
    segments: Any = None  # each call's own
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor], tape: Tape) -> tuple[Tensor, ...]:
        (stream,) = inputs
        normed = self.norm.forward(stream, self.qkv_gates.input_quantization)
        projected = self.qkv_gates.forward(normed, tape)
        small, low = normed.value, None
        if self.small_gates:
            small, low = self.small_gates.forward(normed.value, tape)
        tape.save(_Saved(stream, normed.value, projected, low))
        qkv = convolve(projected, self.taps[:, 0], self.segments, self.widths)
        gates = projected[:, len(self.taps) :].unflatten(1, (-1, self.head_dim))
        return *qkv, cast(small, stream.dtype), stream, gates

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None]:
        *d_qkv, d_small, d_stream, d_gates = gradient
        stream, normed, projected, low = tape.take(_Saved)
        wanted = self.qkv_gates.projection.gradient_quantization
        d_projected = convolve_backward(
            d_qkv, d_gates.flatten(1), projected, self.taps[:, 0], self.segments, wanted
        )
        self.qkv_gates.adapter_backward(d_projected, tape, lambda: normed)
        d_normed = None
        if tape.needs_input_gradient:
            d_normed = self.qkv_gates.input_backward(d_projected, tape)
        if self.small_gates:
            self.small_gates.backward(d_small, normed, low, d_normed, tape)
        if d_normed is None:
            return (None,)
        if not self.small_gates:
            d_normed += d_small
        return (self.norm.backward(d_normed, stream, d_stream, quantization).value,)
