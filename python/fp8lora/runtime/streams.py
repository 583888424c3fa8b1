"""A layer with gated residual streams. Its mixer and its feed-forward are the usual sublayers.

Each of those has no norm, reads a mix of the streams as if that were the one stream, and gives back
its update alone. `_Gather` comes before it, and `_Inject` after.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.models import family as declared
from fp8lora.ops.elementwise.streams import Streams
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.runtime.bypass import Bypass
from fp8lora.runtime.context import Context, TrainerContext
from fp8lora.runtime.n_grams import NGrams
from fp8lora.runtime.parts import AnyLinear
from fp8lora.runtime.run import Stretch
from fp8lora.runtime.sublayer import BranchGradient, Stream, Sublayer, Tape, total
from fp8lora.runtime.update import UpdateAlone


class GatedStreams:
    """`mix` is the mixer's forward. Some layers add `n_grams` to the streams first."""

    def __init__(
        self,
        bypass: Bypass,
        part: declared.Streams,
        mix: Callable[[Stream, Context], Stream],
        feed_forward: Sequence[Sublayer],
        n_grams: NGrams | None,
    ) -> None:
        self._mix, self.n_grams = mix, n_grams
        self.feed_forward = bypass.stretch(_AsStream(), *feed_forward, UpdateAlone())
        self._ends = [_ends(bypass, part, attribute) for attribute in part.attributes]

    def forward(self, context: Context, streams: Tensor) -> Tensor:
        """`[tokens, streams * hidden]` in and out."""
        if isinstance(context, TrainerContext):
            token_ids = context.options.pop("ple_input_ids", None)
            if self.n_grams:
                streams = streams + self.n_grams.over_segments(streams, token_ids, context)
        elif self.n_grams and context.past:  # A trial run has none.
            streams = streams + self.n_grams.over_pages(streams, context)
            context = context._replace(past=context.past.pages)
        for (gather, inject), block in zip(self._ends, (self._mix, self._feed), strict=True):
            mixed, streams, logits = context.run(gather, streams)
            (streams,) = context.run(inject, streams, total(block(mixed, context)), logits)
        return streams

    def _feed(self, mixed: Stream, context: Context) -> Stream:
        return context.run(self.feed_forward, mixed)


class LastGate:
    """The decoder's own, which mixes the streams for the head. `bypass` starts from its module."""

    def __init__(self, bypass: Bypass, part: declared.Streams, number: int) -> None:
        self.number, self.norm, self.gemms = number, bypass.norm(part.norm), bypass.gemms
        down, up = map(bypass.any_linear, part.linears[:2])
        self._gather = bypass.stretch(_Gather(Streams(number, *self.norm[:3]), down, up))

    def forward(self, streams: Tensor, context: Context) -> Tensor:
        return context.run(self._gather, streams)[0]


def _ends(bypass: Bypass, part: declared.Streams, attribute: str) -> tuple[Stretch, Stretch]:
    number = bypass.stock(attribute, part.class_name).hc_count
    stages = Streams(number, *bypass.norm(part.norm, f"{attribute}.")[:3])
    linears = (bypass.any_linear(f"{attribute}.{name}") for name in part.linears)
    return bypass.stretch(_Gather(stages, *linears)), bypass.stretch(_Inject(stages))


class _Gathered(NamedTuple):
    streams: Tensor
    normed: Tensor
    low: Tensor
    gates: Tensor


@dataclass(frozen=True)
class _Gather:
    """From `(streams,)` to `(mixed, streams)`, and any logits. The streams pass through so that the
    norm's backward can add their gradient on the way."""

    stages: Streams
    down: AnyLinear
    up: AnyLinear
    shares: AnyLinear | None = None  # it gives the logits of each stream's share of the update
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor], tape: Tape) -> tuple[Tensor, ...]:
        (streams,) = inputs
        normed = self.stages.norm(streams, self.down.input_quantization)
        logits = []
        if shares := self.shares:
            logits.append(shares.forward(shares.input_quantization.apply(normed.value), tape))
        low = self.down.forward(normed, tape) / self.stages.number
        gates = self.up.forward(self.up.input_quantization.apply(F.silu(low)), tape)
        tape.save(_Gathered(streams, normed.value, low, gates))
        return self.stages.mix(gates, normed.value), streams, *logits

    def backward(
        self, gradient: tuple[Tensor, ...], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor]:
        d_mixed, d_streams, *d_logits = gradient
        streams, normed, low, gates = tape.take(_Gathered)
        d_gates = self.stages.mix_backward(d_mixed, gates, normed, self.up.gradient_quantization)
        d_opened = self.up.backward(d_gates, F.silu(low), tape)
        del d_gates
        d_low = torch.ops.aten.silu_backward(d_opened, low) / self.stages.number
        d_normed = self.down.backward(self.down.gradient_quantization.apply(d_low), normed, tape)
        if self.shares:
            operand = self.shares.gradient_quantization.apply(d_logits[0])
            d_normed = self.shares.backward(operand, normed, tape, onto=d_normed)
        return (self.stages.norm_backward(d_normed, d_mixed, gates, streams, d_streams),)


class _Injected(NamedTuple):
    update: Tensor
    logits: Tensor


@dataclass(frozen=True)
class _Inject:
    """From `(streams, update, logits)` to `(streams,)`."""

    stages: Streams
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor, Tensor, Tensor], tape: Tape) -> tuple[Tensor]:
        tape.save(_Injected(*inputs[1:]))
        return (self.stages.inject(*inputs),)

    def backward(
        self, gradient: tuple[Tensor], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, ...]:
        return *gradient, *self.stages.inject_backward(*gradient, *tape.take(_Injected))


@dataclass(frozen=True)
class _AsStream:
    """Lets a run begin with a feed-forward."""

    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor], tape: Tape) -> Tensor:
        return inputs[0]

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> tuple[Tensor]:
        return (gradient.stream,)
