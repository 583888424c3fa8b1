"""A layer's attention, as sublayers that leave room for the model's own in the middle."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fp8lora.ops.attention.causal import Attended, Attention, unpadded
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.runtime.parts import Linear, NoNorm, Norm
from fp8lora.runtime.sublayer import Tape


class _Saved(NamedTuple):
    stream: Tensor
    qkv: Tensor
    cos: Tensor
    sin: Tensor
    query_scale: Tensor | None


@dataclass(frozen=True)
class AttentionInput:
    """Norm, Q/K/V, head norms and rotary: from `(stream, cos, sin, query_scale)` to
    `(q, k, v, stream)`, and then the output's gates if there are any.

    The stream is `[tokens, hidden]`, and the heads `[batch, length, heads, dim]`. The stream passes
    through so that the norm's backward can add its gradient on the way.
    """

    norm: Norm | NoNorm
    qkv: Linear
    q_heads: int
    head_dim: int
    q_norm: Norm | None
    k_norm: Norm | None
    has_rotary: bool
    has_gates: bool
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Any, ...], tape: Tape) -> tuple[Tensor, ...]:
        stream, *tables = inputs
        rotary = self.rotary(*tables)
        qkv = self.heads(self.norm.forward(stream, self.qkv.input_quantization), rotary, tape)
        q, k = rotary.forward(qkv)
        tape.save(_Saved(stream, qkv, *tables))
        gates = [qkv[:, :, 1 : 2 * self.q_heads : 2].flatten(0, 1)] if self.has_gates else []
        return q, k, qkv[:, :, -k.shape[2] :], stream, *gates

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None, ...]:
        dq, dk, dv, d_stream, *d_gates = gradient
        stream, qkv, cos, sin, query_scale = tape.take(_Saved)
        d_heads = dq, dk, dv, *(d.view(dq.shape) for d in d_gates)
        wanted = self.qkv.projection.gradient_quantization
        d_qkv = self.rotary(cos, sin, query_scale).backward(d_heads, qkv, wanted)
        self.qkv.adapter_backward(d_qkv, tape, lambda: self.norm.again(stream))
        if not tape.needs_input_gradient:
            return None, None, None, None
        d_normed = self.qkv.input_backward(d_qkv, tape)
        return self.norm.backward(d_normed, stream, d_stream, quantization).value, None, None, None

    def heads(self, normed: Operand, rotary: Rotary, tape: Tape) -> Tensor:
        """Queries, keys and values side by side, before their norms and rotary."""
        qkv = self.qkv.forward(normed, tape)
        return qkv.view(-1, rotary.cos.shape[1], qkv.shape[1] // self.head_dim, self.head_dim)

    def rotary(self, cos: Tensor, sin: Tensor, query_scale: Tensor | None) -> Rotary:
        if not self.has_rotary:
            cos = sin = cos[:, :, :0]
        weights: tuple[Tensor | None, Tensor | None] = None, None
        eps = offset = 0.0
        if self.q_norm and self.k_norm:
            weights, (_, eps, offset) = (self.q_norm.weight, self.k_norm.weight), self.q_norm
        return Rotary(self.q_heads, cos, sin, *weights, eps, offset, query_scale, self.has_gates)


@dataclass
class SegmentAttention:
    """From `(q, k, v, *others)` to `(attended, *others)`."""

    attention: Attention
    batch: int
    head_dim: int
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> tuple[Tensor, ...]:
        q, k, v, *others = inputs
        saved = self.attention.forward(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        tape.save(saved)
        return unpadded(saved.out, self.head_dim).flatten(1), *others

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, ...]:
        (d_attended, *others), saved = gradient, tape.take(Attended)
        heads = self.attention.backward(d_attended.unflatten(1, (-1, self.head_dim)), saved)
        return *(d.view(self.batch, -1, *d.shape[1:]) for d in heads), *others
