"""The two halves of a decoder layer around its attention, each with a hand-paired backward.

Every elementwise stage writes the FP8 copy that the next GEMM reads, in both directions.
Activations are `[tokens, width]`. Only adapters and the layer's input receive gradients.

The ops' implementations are called directly: with the dispatcher's cost on each of a layer's
dozens of calls, the host would fall behind the GPU.
"""

# mypy cannot follow a call that unpacks more than one tuple.
# mypy: disable-error-code="arg-type, call-arg"

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import fused
from ..ops.checks import ceil_div
from .projection import Adapter, Operand, Projection

# The MLP's gradients are the largest tensors of a step, so they exist for this many tokens at most.
MLP_BACKWARD_TOKENS = 2048


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    q_heads: int

    @property
    def tables(self) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:
        return self.q_norm, self.k_norm, self.cos, self.sin


def _kept_for(adapter: Adapter, x: Tensor) -> Tensor | None:
    """Only an adapter's gradient needs a projection's input."""
    return None if adapter.a is None else x


def _normed_for(adapter: Adapter, x: Tensor, norm: Norm) -> Tensor | None:
    """A norm's output is not kept: one more pass over its input costs less than the memory."""
    return None if adapter.a is None else fused.rms_norm(x, None, *norm)[1]


class BeforeAttention(torch.autograd.Function):
    """Norm, Q/K/V, head norms and rotary. Returns `q`, `k`, `v` and the residual stream.

    The stream passes through so that the norm's backward can add its gradient on the way.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, norm: Norm, qkv_proj: Projection, rotary: Rotary
    ) -> tuple[Tensor, ...]:
        adapter, (batch, length, _) = Adapter(a, b), x.shape
        normed = Operand(
            *fused.rms_norm(x.flatten(0, 1), None, *norm, *qkv_proj.input_quantization)[1:]
        )
        low = adapter.down(normed.value)
        qkv = qkv_proj.forward(normed, low, b).unflatten(1, (-1, rotary.cos.shape[-1]))
        qkv = qkv.unflatten(0, (batch, length))
        q, k = fused.norm_rotary(qkv, *rotary.tables, rotary.q_heads, rotary.eps)
        ctx.save_for_backward(x, a, b, low, qkv)
        ctx.stages = norm, qkv_proj, rotary
        return q, k, qkv[:, :, -k.shape[2] :], x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor, d_stream: Tensor) -> tuple:
        x, a, b, low, qkv = ctx.saved_tensors
        norm, qkv_proj, rotary = ctx.stages
        d_qkv = Operand(
            *fused.norm_rotary_backward(
                dq, dk, dv, qkv, *rotary.tables, rotary.eps, *qkv_proj.gradient_quantization
            )
        )
        adapter, stream = Adapter(a, b), x.flatten(0, 1)
        d_low, da, db = adapter.gradients(d_qkv.value, _normed_for(adapter, stream, norm), low)
        dx = None
        if ctx.needs_input_grad[0]:
            d_normed = qkv_proj.backward(d_qkv, d_low, adapter.a_transposed())
            dx, *_ = fused.rms_norm_backward(d_normed, stream, d_stream.flatten(0, 1), *norm)
            dx = dx.view_as(x)
        return dx, da, db, None, None, None


class AfterAttention(torch.autograd.Function):
    """Output projection, residual, norm and the MLP, up to the operands of its last GEMM.

    The first result is the stream before the MLP is added, yet its backward is that of the sum.
    `after_attention` adds the rest outside autograd, after the last tensor has been saved, which
    is where gradient checkpointing stops recomputing: the last GEMM runs once, not twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        attended: Tensor,
        x: Tensor,
        norm: Norm,
        projections: tuple[Projection, Projection, Projection],
        *matrices: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        o_proj, gate_up_proj, down_proj = projections
        o, gate_up, down = map(Adapter, matrices[::2], matrices[1::2])

        o_low = o.down(attended)
        update = o_proj.forward(Operand.quantized(attended, o_proj.input_quantization), o_low, o.b)
        stream, normed, *copy = fused.rms_norm(update, x, *norm, *gate_up_proj.input_quantization)
        del update
        gate_up_low = gate_up.down(normed)
        gates = gate_up_proj.forward(Operand(normed, *copy), gate_up_low, gate_up.b)
        del normed, copy
        activated = Operand(*fused.swiglu(gates, *down_proj.input_quantization))
        down_low = down.down(activated.value)

        inputs = map(_kept_for, (o, down), (attended, activated.value))
        ctx.save_for_backward(stream, gates, *inputs, o_low, gate_up_low, down_low, *matrices)
        ctx.stages = norm, projections
        ctx.mark_non_differentiable(*(t for t in (*activated, down_low) if t is not None))
        ctx.set_materialize_grads(False)
        return stream, *activated, down_low

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, *_: None) -> tuple:
        stream, gates, attended, activated, *rest = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # lets each `del` below free its tensor
        (o_low, gate_up_low, down_low), matrices = rest[:3], rest[3:]
        o, gate_up, down = map(Adapter, matrices[::2], matrices[1::2])
        norm, (o_proj, gate_up_proj, down_proj) = ctx.stages

        dy = dy.contiguous()
        d_down_low, *d_down = down.gradients(dy, activated, down_low)
        del activated
        down_at, gate_up_at = down.a_transposed(), gate_up.a_transposed()

        def through_mlp(tokens: slice) -> tuple[Tensor, Tensor | None, Tensor | None]:
            def cut(tensor: Tensor | None) -> Tensor | None:
                return None if tensor is None else tensor[tokens]

            d_update = Operand.quantized(dy[tokens], down_proj.gradient_quantization)
            d_activated = down_proj.backward(d_update, cut(d_down_low), down_at)
            del d_update
            d_gates = Operand(
                *fused.swiglu_backward(d_activated, cut(gates), *gate_up_proj.gradient_quantization)
            )
            del d_activated
            normed = _normed_for(gate_up, stream[tokens], norm)
            d_low, da, db = gate_up.gradients(d_gates.value, normed, cut(gate_up_low))
            return gate_up_proj.backward(d_gates, d_low, gate_up_at), da, db

        pieces = [through_mlp(tokens) for tokens in _even_slices(len(dy), MLP_BACKWARD_TOKENS)]
        gates = None
        d_normed, *d_gate_up = _gather(pieces)
        del pieces
        d_stream = Operand(
            *fused.rms_norm_backward(d_normed, stream, dy, *norm, *o_proj.gradient_quantization)
        )
        d_o_low, *d_o = o.gradients(d_stream.value, attended, o_low)
        d_attended = o_proj.backward(d_stream, d_o_low, o.a_transposed())
        return d_attended, d_stream.value, None, None, *d_o, *d_gate_up, *d_down


def _even_slices(count: int, most: int) -> list[slice]:
    pieces = max(1, ceil_div(count, most))
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def _gather(pieces: list) -> tuple:
    """Stacks the pieces' input gradients, and sums their adapter gradients."""
    if len(pieces) == 1:
        return pieces[0]
    dx, *adapter = zip(*pieces, strict=True)
    return torch.cat(dx), *(None if d[0] is None else torch.stack(d).sum(0) for d in adapter)


def after_attention(
    attended: Tensor,
    x: Tensor,
    norm: Norm,
    projections: tuple[Projection, Projection, Projection],
    adapters: tuple[Adapter, Adapter, Adapter],
) -> Tensor:
    """The layer's output, from its attention's output and its input."""
    matrices = [matrix for adapter in adapters for matrix in adapter]
    stream, *activated, low = AfterAttention.apply(attended, x, norm, projections, *matrices)
    with torch.no_grad():
        update = projections[2].forward(Operand(*activated), low, adapters[2].b)
    return stream + update
