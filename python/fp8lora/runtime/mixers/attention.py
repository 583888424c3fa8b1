"""Causal attention. Its sublayers are `Input`, any `NormedValues`, a middle, and `MixerOutput`.

Only the middle depends on where the past is:

- in the trainer's segments: `Heads` and `_OverSegments`, and the whole layer is one run;
- in the sampler's pages: `_OverPages`;
- in transformers' cache, behind its mask or with another layer: `Heads`, then its own function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lora.interop.attention import ROUNDS_KEYS, attend, segments_of
from fp8lora.models import family as declared
from fp8lora.ops.attention import fp8_cache, paged
from fp8lora.ops.attention.causal import Attended, Attention, unpadded
from fp8lora.ops.backend import cast
from fp8lora.ops.elementwise.output_gate import OutputGate
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.runtime import costly
from fp8lora.runtime.bypass import Bypass, Unfusable
from fp8lora.runtime.context import Context, Options, SamplerContext, TrainerContext
from fp8lora.runtime.mixers.output import MixerOutput
from fp8lora.runtime.parts import Linear, NoNorm, Norm
from fp8lora.runtime.run import Stretch
from fp8lora.runtime.sublayer import Stream, Sublayer, Tape


class Pages(NamedTuple):
    """A layer's keys and values, and the slot in them of each of the step's tokens."""

    cache: paged.Paged
    slots: Tensor


# What a sampler gives this mixer: pages, or an attention that keeps them itself. That takes the
# step's `q`, `k` and `v`, each `[tokens, heads, dim]`, and returns the shape of `q`.
Past = Pages | Callable[[Tensor, Tensor, Tensor], Tensor]


class AttentionMixer:
    shortfall: str | None = None

    def __init__(
        self,
        bypass: Bypass,
        part: declared.Attention,
        norm: Norm | NoNorm,
        rest: Callable[[], list[Sublayer]],
    ) -> None:
        module = self.module = bypass.stock(part.attribute, part.class_name)
        self._part, prefix = part, f"{part.attribute}."
        self.borrows_keys, self.lends_keys = part.borrows_keys(module), part.lends_keys(module)
        norms = (part.head_norms or ())[: 1 if self.borrows_keys else 2]
        head_norms = [bypass.norm(own, prefix) for own in norms]
        if len({own.eps for own in head_norms}) > 1:
            raise Unfusable("its query and key norms differ in epsilon")
        names = [name for name in part.qkv if getattr(module, name, None) is not None]
        self.entry: list[Sublayer] = [
            Input(norm, bypass.linear(part.attribute, names), module.head_dim)
        ]
        output = bypass.linear(part.attribute, [part.output])
        self.head_dim: int = module.head_dim
        self.q_heads: int = getattr(module, part.output).weight.shape[1] // self.head_dim
        others = sum(getattr(module, name).weight.shape[0] for name in names) // self.head_dim
        others -= self.q_heads * (1 + part.has_gates)
        has_values = len(names) == len(part.qkv)
        self.kv_heads: int = others // 2 if has_values else others  # none, if it borrows them
        if part.value_norm and not self.borrows_keys:
            ones = torch.ones_like(head_norms[0].weight)
            value_norm = bypass.unweighted_norm(part.value_norm, prefix, ones)
            self.entry.append(NormedValues(value_norm, self.kv_heads, has_values))
        has_rotary, is_fp8 = bool(part.has_rotary(module)), hasattr(module, ROUNDS_KEYS)
        rounds = is_fp8 and not self.borrows_keys
        self.heads = Heads(self.q_heads, head_norms, has_rotary, part.has_gates, rounds)
        gate = OutputGate() if part.has_gates else None
        self.before = bypass.stretch(*self.entry, self.heads)
        self.after = bypass.stretch(MixerOutput(output, gate), *rest())
        self._adapters = bypass.stretch(*self.entry, *self.after.sublayers).adapters

    @property
    def window(self) -> int | None:
        return self._part.window(self.module) if self._part.window else None

    def query_scale(self, positions: Any, dtype: torch.dtype) -> Tensor | None:
        scale = self._part.query_scale
        return scale(self.module, positions).to(dtype) if scale else None

    def why_not(self, x: Tensor, options: Options) -> str | None:
        if options.get("output_attentions", self.module.config.output_attentions):
            return "output_attentions is set"
        cos, sin = options["position_embeddings"]
        if cos.requires_grad:
            return "its rotary embedding is being trained"
        fits = cos.shape == sin.shape and cos.shape[:-1] in ((1, x.shape[1]), x.shape[:2])
        if not fits or cos.shape[2] > self.head_dim or cos.shape[2] % 2:
            return "its rotary tables have an unusual shape"
        positions = options.get("position_ids")
        if self._part.query_scale and getattr(positions, "shape", ()) != cos.shape[:2]:
            return "it is not given the position_ids of its rotary tables"
        return None

    def forward(self, stream: Any, context: Context) -> Stream:
        middle: list[Any]
        if isinstance(context, SamplerContext):
            tables = context.tables
            middle = [_OverPages(self.heads, context.past, self.module.scaling, self.window)]
        else:
            tables = self._tables(context.options, stream.dtype)
            if (attention := self._over_segments(stream, context)) is None:
                return context.checkpointed(self._around_stock_attention, stream, *tables)
            middle = [self.heads, _OverSegments(attention, context.batch, self.head_dim)]
        whole = Stretch([*self.entry, *middle, *self.after.sublayers], self._adapters)
        return context.run(whole, stream, *tables)

    def _tables(self, options: Options, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        cos, sin = options.pop("position_embeddings")
        scale = self.query_scale(options.get("position_ids"), dtype)
        return cast(cos, dtype), cast(sin, dtype), scale

    def _over_segments(self, stream: Tensor, context: TrainerContext) -> Attention | None:
        """None if the call needs transformers' function, or autograd between two layers' keys."""
        module, options = self.module, context.options
        if self._part.window:
            options["sliding_window"] = self.window
        if self.borrows_keys or self.lends_keys:
            return None
        if (segments := segments_of(module, stream, context.batch, options)) is None:
            return None
        return Attention(segments, module.scaling, options.get("sliding_window"), module)

    def _around_stock_attention(self, context: TrainerContext, *inputs: Any) -> Tensor:
        q, k, v, stream, *gates = context.run(self.before, *inputs)
        own = None if self.borrows_keys else (k, v)
        attended = attend(self.module, q, own, context.options, lends=self.lends_keys)
        return context.run(self.after, attended.reshape(len(stream), -1), stream, *gates)


class _Rows(NamedTuple):
    rows: Tensor


@dataclass(frozen=True)
class Input:
    """Norm and Q/K/V: from `(stream, cos, sin, query_scale)` to the same with `qkv` in front.

    The stream is `[tokens, hidden]`, and `qkv [batch, length, heads, dim]`. The stream passes
    through so that the norm's backward can add its gradient on the way.
    """

    norm: Norm | NoNorm
    qkv: Linear
    head_dim: int

    @property
    def gradient_quantization(self) -> Quantization:
        return self.qkv.projection.gradient_quantization

    def forward(self, inputs: tuple[Any, ...], tape: Tape) -> tuple[Any, ...]:
        stream, cos, sin, query_scale = inputs
        stream, normed = self.norm.after(stream, self.qkv.input_quantization)
        qkv = self.qkv.forward(normed, tape)
        tape.save(_Rows(stream))
        qkv = qkv.view(-1, cos.shape[1], qkv.shape[1] // self.head_dim, self.head_dim)
        return qkv, stream, cos, sin, query_scale

    def backward(
        self, gradient: tuple[Operand, Tensor], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None, ...]:
        (d_qkv, d_stream), (stream,) = gradient, tape.take(_Rows)
        self.qkv.adapter_backward(d_qkv, tape, lambda: self.norm.again(stream))
        if not tape.needs_input_gradient:
            return None, None, None, None
        d_normed = self.qkv.input_backward(d_qkv, tape)
        return self.norm.backward(d_normed, stream, d_stream, quantization).value, None, None, None


@dataclass(frozen=True)
class NormedValues:
    """Norms the last heads of `qkv`. With no values of its own, a layer makes them of its keys."""

    norm: Norm
    heads: int
    has_values: bool
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Any, ...], tape: Tape) -> tuple[Any, ...]:
        qkv, *others = inputs
        raw = qkv[:, :, -self.heads :]
        tape.save(saved := _Rows(raw.contiguous().flatten(0, 2)))
        kept = qkv[:, :, : -self.heads] if self.has_values else qkv
        return torch.cat([kept, self.norm.again(saved.rows).view(raw.shape)], dim=2), *others

    def backward(
        self, gradient: tuple[Operand, Tensor], tape: Tape, quantization: Quantization
    ) -> tuple[Operand, Tensor]:
        (d_qkv, d_stream), (raw,) = gradient, tape.take(_Rows)
        dim, width = raw.shape[1], self.heads * raw.shape[1]
        d_kept, d_values = d_qkv.value[:, :-width], d_qkv.value[:, -width:]
        d_raw = self.norm.backward(d_values.reshape(-1, dim), raw, None, Quantization()).value
        if self.has_values:
            d_values.copy_(d_raw.view(-1, width))
            return quantization.apply(d_qkv.value), d_stream
        d_kept[:, -width:] += d_raw.view(-1, width)
        return quantization.apply(d_kept.contiguous()), d_stream


class _Turned(NamedTuple):
    qkv: Tensor
    cos: Tensor
    sin: Tensor
    query_scale: Tensor | None


@dataclass(frozen=True)
class Heads:
    """Head norms and rotary: to `(q, k, v, stream)`, and then any gates of the output."""

    q_heads: int
    norms: list[Norm]  # of the queries and of the keys, as far as it has them
    has_rotary: bool
    has_gates: bool
    rounds: bool  # keys and values, as an FP8 cache would. Gradients pass straight through
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Any, ...], tape: Tape) -> tuple[Tensor, ...]:
        qkv, stream, *tables = inputs
        q, k, v = self.split(qkv, *tables)
        if self.rounds:
            k, v = fp8_cache.rounded(k, v)
        tape.save(_Turned(qkv, *tables))
        return q, k, v, stream, *self.gates(qkv)

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Operand, Tensor]:
        dq, dk, dv, d_stream, *d_gates = gradient
        qkv, cos, sin, query_scale = tape.take(_Turned)
        d_heads = dq, dk, dv, *(d.view(dq.shape) for d in d_gates)
        return self.rotary(cos, sin, query_scale).backward(d_heads, qkv, quantization), d_stream

    def split(self, qkv: Tensor, *tables: Any) -> tuple[Tensor, Tensor, Tensor]:
        q, k = self.rotary(*tables).forward(qkv)
        return q, k, qkv[:, :, qkv.shape[2] - k.shape[2] :]

    def gates(self, qkv: Tensor) -> list[Tensor]:
        return [qkv[:, :, 1 : 2 * self.q_heads : 2].flatten(0, 1)] if self.has_gates else []

    def rotary(self, cos: Tensor, sin: Tensor, query_scale: Tensor | None) -> Rotary:
        if not self.has_rotary:
            cos = sin = cos[:, :, :0]
        q_weight, eps, offset = self.norms[0][:3] if self.norms else (None, 0.0, 0.0)
        weights = q_weight, self.norms[1].weight if self.norms[1:] else None
        return Rotary(self.q_heads, cos, sin, *weights, eps, offset, query_scale, self.has_gates)


class _Output(NamedTuple):
    out: Tensor
    lse: Tensor | None


class _OverSegments(NamedTuple):
    """From `(q, k, v, *others)` to `(attended, *others)`."""

    attention: Attention
    batch: int
    head_dim: int
    gradient_quantization: Quantization = Quantization()

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> tuple[Tensor, ...]:
        q, k, v, *others = inputs
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        keeps = tape.keeps_costly and self.attention.segments.most_keys >= costly.KEYS
        if keeps and tape.is_replay:
            saved = self.attention.again(q, k, v, *tape.recall(_Output))
        else:
            saved = self.attention.forward(q, k, v)
            if keeps:
                tape.keep(_Output(saved.out, saved.lse))
        tape.save(saved)
        return unpadded(saved.out, self.head_dim).flatten(1), *others

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, ...]:
        (d_attended, *others), saved = gradient, tape.take(Attended)
        heads = self.attention.backward(d_attended.unflatten(1, (-1, self.head_dim)), saved)
        return *(d.view(self.batch, -1, *d.shape[1:]) for d in heads), *others


class _OverPages(NamedTuple):
    """`Heads` and attention in one, since the rotary writes keys straight into their pages."""

    heads: Heads
    past: Past
    scale: float
    window: int | None

    def forward(self, inputs: tuple[Any, ...], tape: Tape) -> tuple[Tensor, ...]:
        if not isinstance(self.past, Pages):
            q, k, v, *others = self.heads.forward(inputs, tape)
            return self.past(q[0], k[0], v[0]).flatten(1), *others
        (qkv, stream, *tables), (cache, slots) = inputs, self.past
        if self.heads.rounds:
            q, k, v = self.heads.split(qkv, *tables)
            fp8_cache.store(k, v, cache, slots)
        else:
            q = self.heads.rotary(*tables).to_cache(qkv, cache.keys, cache.values, slots)
        attended = paged.attend(q[0], cache, self.scale, self.window)
        return attended.flatten(1), stream, *self.heads.gates(qkv)
