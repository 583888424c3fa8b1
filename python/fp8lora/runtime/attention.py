"""A layer's attention, as three sublayers, so that the middle one can be the model's own."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..ops import stages
from ..ops.attention import Attended, Attention
from ..ops.quantize import Operand, Quantization
from .parts import Linear, Norm
from .sublayer import Branch, Tape


class _Saved(NamedTuple):
    stream: Tensor
    qkv: Tensor
    cos: Tensor
    sin: Tensor


class _SavedOutput(NamedTuple):
    attended: Tensor


@dataclass(frozen=True)
class AttentionInput:
    """Norm, Q/K/V, head norms and rotary: from `(stream, cos, sin)` to `(q, k, v, stream)`.

    The stream is `[tokens, hidden]`, and the heads `[batch, length, heads, dim]`. The stream passes
    through so that the norm's backward can add its gradient on the way.
    """

    norm: Norm
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    head_eps: float
    q_heads: int
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> tuple[Tensor, ...]:
        stream, cos, sin = inputs
        normed = self.norm.forward(stream, self.qkv.input_quantization)
        qkv = self.heads(normed, cos, tape)
        q, k = stages.norm_rotary(qkv, self.rotary(cos, sin), self.q_heads)
        tape.save(_Saved(stream, qkv, cos, sin))
        return q, k, qkv[:, :, -k.shape[2] :], stream

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None, ...]:
        dq, dk, dv, d_stream = gradient
        stream, qkv, cos, sin = tape.take(_Saved)
        wanted = self.qkv.projection.gradient_quantization
        d_qkv = stages.norm_rotary_backward(dq, dk, dv, qkv, self.rotary(cos, sin), wanted)
        self.qkv.adapter_backward(d_qkv, tape, lambda: self.norm.again(stream))
        if not tape.needs_input_gradient:
            return None, None, None
        d_normed = self.qkv.input_backward(d_qkv, tape)
        return self.norm.backward(d_normed, stream, d_stream, quantization).value, None, None

    def heads(self, normed: Operand, cos: Tensor, tape: Tape) -> Tensor:
        """Queries, keys and values side by side, before their norms and rotary."""
        qkv = self.qkv.forward(normed, tape)
        _, length, dim = cos.shape
        return qkv.view(-1, length, qkv.shape[1] // dim, dim)

    def rotary(self, cos: Tensor, sin: Tensor) -> stages.Rotary:
        return stages.Rotary(self.q_norm, self.k_norm, cos, sin, self.head_eps)


@dataclass
class SegmentAttention:
    """From `(q, k, v, stream)` to `(attended, stream)`."""

    attention: Attention
    batch: int
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> tuple[Tensor, Tensor]:
        q, k, v, stream = inputs
        saved = self.attention.forward(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        tape.save(saved)
        return saved.out.flatten(1), stream

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, ...]:
        (d_attended, d_stream), saved = gradient, tape.take(Attended)
        heads = self.attention.backward(d_attended.view_as(saved.out), saved)
        return *(d.view(self.batch, -1, *d.shape[1:]) for d in heads), d_stream


@dataclass(frozen=True)
class AttentionOutput:
    """From `(attended, stream)` to the branch that projects the one onto the other."""

    output: Linear

    @property
    def gradient_quantization(self) -> Quantization:
        return self.output.projection.gradient_quantization

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> Branch:
        attended, stream = inputs
        operand = self.output.input_quantization.apply(attended)
        branch = self.output.branch(stream, operand, tape)
        tape.save(_SavedOutput(attended))
        return branch

    def backward(
        self, gradient: Operand, tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, Tensor]:
        (attended,) = tape.take(_SavedOutput)
        self.output.adapter_backward(gradient, tape, lambda: attended)
        return self.output.input_backward(gradient, tape), gradient.value
