"""The sublayers on either side of a layer's attention."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..ops import fused
from ..ops.projection import Operand
from ..ops.quantize import Quantization
from .parts import Linear, Norm
from .sublayer import Branch, Tape


class _Saved(NamedTuple):
    stream: Tensor
    qkv: Tensor
    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class AttentionInput:
    """Norm, Q/K/V, head norms and rotary: from `(stream, cos, sin)` to `(q, k, v, stream)`.

    The stream passes through so that the norm's backward can add its gradient on the way.
    """

    norm: Norm
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    head_eps: float
    q_heads: int
    gradient_quantization = Quantization()

    @property
    def indices(self) -> list[int]:
        return [self.qkv.index]

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> tuple[Tensor, ...]:
        stream, cos, sin = inputs
        normed = self.norm.forward(stream.flatten(0, 1), self.qkv.input_quantization)
        qkv = self.qkv.forward(normed, tape)
        qkv = qkv.view(*stream.shape[:2], qkv.shape[1] // cos.shape[-1], cos.shape[-1])
        q, k = fused.norm_rotary(
            qkv, self.q_norm, self.k_norm, cos, sin, self.q_heads, self.head_eps
        )
        tape.save(_Saved(stream, qkv, cos, sin))
        return q, k, qkv[:, :, -k.shape[2] :], stream

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None, ...]:
        dq, dk, dv, d_stream = gradient
        stream, qkv, cos, sin = tape.take(_Saved)
        rows = stream.flatten(0, 1)
        rotary = qkv, self.q_norm, self.k_norm, cos, sin, self.head_eps
        wanted = self.qkv.projection.gradient_quantization
        d_qkv = Operand(*fused.norm_rotary_backward(dq, dk, dv, *rotary, *wanted))
        self.qkv.adapter_backward(d_qkv, tape, lambda: self.norm.again(rows))
        if not tape.needs_input_gradient:
            return None, None, None
        d_normed = self.qkv.input_backward(d_qkv, tape)
        d_rows = self.norm.backward(d_normed, rows, d_stream.flatten(0, 1), quantization)
        return d_rows.value.view_as(stream), None, None


@dataclass(frozen=True)
class AttentionOutput:
    """From `(attended, stream)` to the branch that projects the one onto the other."""

    output: Linear

    @property
    def indices(self) -> list[int]:
        return [self.output.index]

    @property
    def gradient_quantization(self) -> Quantization:
        return self.output.projection.gradient_quantization

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> Branch:
        attended, stream = inputs
        operand = Operand.quantized(attended, self.output.input_quantization)
        return self.output.branch(stream, operand, tape)

    def backward(
        self, gradient: Operand, tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, Tensor]:
        self.output.adapter_backward(gradient, tape)
        return self.output.input_backward(gradient, tape), gradient.value
