"""A gated delta net. Its sublayers are `DeltaNetInput`, a middle, and `MixerOutput`.

On our own rule the middle is `_OverSegments`, and the whole layer is one run. A prefix, a borrowed
rule or trained gates put the rule under autograd, between two runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8lora.interop import delta_net, delta_rule
from fp8lora.interop.attention import PADDING, SEGMENTS, has_cache, rows_of
from fp8lora.models import family as declared
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import say_once
from fp8lora.ops.beside import beside
from fp8lora.ops.delta import paged, rule
from fp8lora.ops.delta.convolution import KERNEL_TAPS, convolve, convolve_backward
from fp8lora.ops.elementwise.output_gate import OutputGate
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.runtime.bypass import Bypass, Unfusable
from fp8lora.runtime.context import Context, Options, SamplerContext, TrainerContext
from fp8lora.runtime.mixers.output import MixerOutput
from fp8lora.runtime.parts import Linear, NarrowLinear, NoNorm, Norm
from fp8lora.runtime.run import Stretch
from fp8lora.runtime.sublayer import Branch, BranchGradient, Stream, Sublayer, Tape


def recurrent_segments(stream: Tensor, context: TrainerContext) -> Segments | None:
    """None if only a stock module can take the call."""
    if segments := (options := context.options).get(SEGMENTS):
        return segments
    # transformers marks packed sequences with the last two, for kernels that can keep them apart.
    marks = PADDING if PADDING in options else "attention_mask", "cu_seq_lens_q", "seq_idx"
    needs_stock = has_cache(options) or any(options.get(name) is not None for name in marks)
    return None if needs_stock else rows_of(stream, context.batch)


class DeltaNetMixer:
    """With a cache or a padding mask the net runs itself. Otherwise only its delta rule does."""

    shortfall: str | None = None

    def __init__(
        self,
        bypass: Bypass,
        part: declared.DeltaNet,
        norm: Norm | NoNorm,
        rest: Callable[[], list[Sublayer]],
    ) -> None:
        net = self.module = bypass.stock(part.attribute, part.class_name)
        convolution = bypass.module(f"{part.attribute}.conv1d")
        is_plain = type(convolution) is nn.Conv1d and convolution.bias is None
        if not is_plain or net.activation != "silu":
            raise Unfusable(f"its {part.attribute}.conv1d is not a plain convolution with a SiLU")
        taps = bypass.keep_frozen(f"{part.attribute}.conv1d", convolution.weight)
        following = rest()
        qkv_gates, small_gates = bypass.linear(part.attribute, part.qkv_gates), None
        try:
            small_gates = bypass.narrow_linear(part.attribute, delta_rule.small_gates_of(net))
        except Unfusable as reason:
            self.shortfall = f"the small gates run unfused because {reason}"
            say_once(f"a delta net is slower: {self.shortfall}.")
        sizes = delta_rule.qkv_widths(net), net.head_v_dim, delta_rule.interleaving_of(net)
        self.entry = DeltaNetInput(norm, qkv_gates, small_gates, taps, *sizes)
        self._entry_adapters = bypass.stretch(self.entry).adapters
        weight, eps, *_ = bypass.norm(part.gated_norm, f"{part.attribute}.")
        gate = OutputGate(weight, eps, part.gates_by_silu(net))
        output = MixerOutput(bypass.linear(part.attribute, [part.output]), gate)
        self.after = bypass.stretch(output, *following)
        self._adapters = bypass.stretch(self.entry, *self.after.sublayers).adapters
        self._before_stock = bypass.stretch(_StockInput(norm))
        self._after_stock = bypass.stretch(_StockOutput(), *following)

    def page_layout(self, drafts: int = 0) -> paged.PageLayout:
        net, taps = self.module, self.entry.taps[:, 0]
        return paged.PageLayout.of(net.num_v_heads, net.head_k_dim, net.head_v_dim, taps, drafts)

    def why_no_pages(self) -> str | None:
        if self.entry.taps.is_cuda and self.entry.taps.shape[2] != KERNEL_TAPS:
            return f"our convolution needs {KERNEL_TAPS} taps"
        return self.shortfall or delta_rule.why_borrowed(self.module)

    def why_not(self, x: Tensor, options: Options) -> str | None:
        return "output_attentions is set" if options.get("output_attentions") else None

    def forward(self, stream: Any, context: Context) -> Stream:
        if isinstance(context, SamplerContext):
            return self._over_pages(context, stream)
        if (segments := recurrent_segments(stream, context)) is None:
            if PADDING in (options := context.options):
                options["attention_mask"] = options.pop(PADDING)
            return context.checkpointed(self._around_stock_net, stream)
        if self._needs_autograd(segments):
            recomputes = context.checkpoint is not None
            return context.checkpointed(partial(self._around_rule, segments, recomputes), stream)
        first = replace(self.entry, past=segments), _OverSegments(self.module, segments)
        return context.run(Stretch([*first, *self.after.sublayers], self._adapters), stream)

    def _needs_autograd(self, segments: Segments) -> bool:
        net, has_prefix = self.module, segments.makes or segments.after
        is_trained = self.shortfall or net.A_log.requires_grad or net.dt_bias.requires_grad
        return bool(has_prefix or is_trained or delta_rule.why_borrowed(net))

    def _enter(self, context: Context, stream: Stream, past: Any) -> Sequence[Tensor]:
        return context.run(Stretch([replace(self.entry, past=past)], self._entry_adapters), stream)

    def _around_rule(
        self, segments: Segments, recomputes: bool, context: TrainerContext, stream: Tensor
    ) -> Tensor:
        net, enter = self.module, partial(self._enter, context)
        *qkv, small, stream, gates = delta_rule.reaching_back(net, enter, stream, segments)
        logits = small if self.entry.small_gates else delta_rule.logits_of(net, small)
        # What a replay saves is held for one layer's backward alone.
        mixed = delta_rule.mix(net, qkv, logits, segments, saves_states=recomputes)
        return context.run(self.after, mixed, stream, gates)

    def _over_pages(self, context: SamplerContext, stream: Stream) -> Stream:
        pages = context.past or self.page_layout().unused(self.entry.taps.device)
        *qkv, logits, stream, gates = self._enter(context, stream, pages)
        mixed = paged.mix(delta_rule.inputs_of(self.module, qkv, logits), pages)
        return context.run(self.after, mixed, stream, gates)

    def _around_stock_net(self, context: TrainerContext, stream: Tensor) -> Tensor:
        normed, stream = context.run(self._before_stock, stream)
        rows = normed.unflatten(0, (context.batch, -1))
        update = delta_net.call(self.module, rows, context.options)
        return context.run(self._after_stock, update.flatten(0, 1), stream)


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
    interleaving: delta_rule.Interleaving | None  # of what `qkv_gates` makes
    past: Any = None  # each call's own: the trainer's segments, or the sampler's pages
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Stream], tape: Tape) -> tuple[Tensor, ...]:
        stream, normed = self.norm.after(*inputs, self.qkv_gates.input_quantization)
        small_gates = beside(stream, partial(self._small, normed.value, tape))
        projected = self.qkv_gates.forward(normed, tape)
        if self.interleaving:
            projected = self.interleaving.apart(projected)
        over_past = paged.convolve if isinstance(self.past, paged.Pages) else convolve
        qkv = over_past(projected, self.taps[:, 0], self.past, self.widths)
        small, low = small_gates()
        tape.save(_Saved(stream, normed.value, projected, low))
        gates = projected[:, len(self.taps) :].unflatten(1, (-1, self.head_dim))
        return *qkv, small, stream, gates

    def _small(self, normed: Tensor, tape: Tape) -> tuple[Tensor, Tensor | None]:
        return self.small_gates.forward(normed, tape) if self.small_gates else (normed, None)

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None]:
        *d_qkv, d_small, d_stream, d_gates = gradient
        stream, normed, projected, low = tape.take(_Saved)
        wanted = self.qkv_gates.projection.gradient_quantization
        convolved = d_qkv, d_gates.flatten(1), projected, self.taps[:, 0], self.past
        if self.interleaving:
            d_apart = convolve_backward(*convolved, Quantization()).value
            d_projected = wanted.apply(self.interleaving.together(d_apart))
        else:
            d_projected = convolve_backward(*convolved, wanted)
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


class _Mixed(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    logits: Tensor


@dataclass(frozen=True)
class _OverSegments:
    """The rule: from what `DeltaNetInput` gives to `(mixed, stream, gates)`."""

    net: Any
    segments: Segments
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> tuple[Tensor, ...]:
        q, k, v, logits, stream, gates = inputs
        x = delta_rule.inputs_of(self.net, (q, k, v), logits)
        mixed, states = rule.forward(x, self.segments, keeps_states=tape.is_replay)
        tape.save(_Mixed(q, k, v, logits))
        if states:
            tape.save(states)
        return mixed, stream, gates

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, ...]:
        states = tape.take(rule.States) if isinstance(tape.records[-1], rule.States) else None
        (d_mixed, *passed), (q, k, v, logits) = gradient, tape.take(_Mixed)
        x = delta_rule.inputs_of(self.net, (q, k, v), logits)
        *d_qkv, d_decay, d_strength = rule.backward(x, self.segments, states, d_mixed)
        return *d_qkv, delta_rule.as_logits(self.net, d_decay, d_strength), *passed


class _Stream(NamedTuple):
    x: Tensor


@dataclass(frozen=True)
class _StockInput:
    """From `(stream,)` to `(normed, stream)`."""

    norm: Norm | NoNorm
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor], tape: Tape) -> tuple[Tensor, Tensor]:
        tape.save(_Stream(*inputs))
        return self.norm.again(*inputs), *inputs

    def backward(
        self, gradient: tuple[Tensor, Tensor], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor]:
        (d_normed, d_stream), stream = gradient, tape.take(_Stream).x
        return (self.norm.backward(d_normed, stream, d_stream, quantization).value,)


@dataclass(frozen=True)
class _StockOutput:
    """From `(update, stream)` to their branch."""

    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor, Tensor], tape: Tape) -> Branch:
        update, stream = inputs
        return Branch.of(stream, update.detach)  # A run may end in it, and add it under autograd.

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, Tensor]:
        return gradient.update.value, gradient.stream
