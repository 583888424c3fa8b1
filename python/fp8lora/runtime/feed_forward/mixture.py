"""A mixture of experts, with the norm before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.beside import beside
from fp8lora.ops.experts.layer import Experts, Kept, Settings
from fp8lora.ops.experts.routing import Routing
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.runtime.feed_forward.mlp import Gated
from fp8lora.runtime.feed_forward.router import Choice, Router
from fp8lora.runtime.parts import NarrowLinear, NoNorm, Norm
from fp8lora.runtime.sublayer import Branch, BranchGradient, Stream, Tape


class _Saved(NamedTuple):
    stream: Tensor
    normed: Tensor | None  # only from a replay, whose backward follows at once


class _Lows(NamedTuple):
    gate_up: Tensor | None
    down: Tensor | None


class _Shared(NamedTuple):
    gates: Tensor
    y: Tensor
    share: Tensor
    share_low: Tensor | None


@dataclass(frozen=True)
class Stacks:
    """A layer's routed experts. `indices` find gate/up's adapter on the tape, and down's."""

    indices: tuple[int, int]
    stored: Sequence[Tensor]
    settings: Settings

    def on(self, tape: Tape) -> Experts:
        return Experts(self.stored, [tape.adapters[i] for i in self.indices], self.settings)


@dataclass(frozen=True)
class SharedExpert:
    """Every token passes through it: `sigmoid(gate(x)) * mlp(x)`."""

    mlp: Gated
    gate: NarrowLinear

    def forward(self, x: Operand, tape: Tape) -> tuple[Tensor, Tensor]:
        """The two factors, which the mixture multiplies as it adds them."""
        logit, low = self.gate.forward(x.value, tape)
        share = logit.sigmoid()
        gates = self.mlp.gate_up.forward(x, tape)
        y = self.mlp.down.forward(self.mlp.activate(gates), tape)
        tape.save(_Shared(gates, y, share, low))
        return y, share

    def backward(self, d_out: Tensor, x: Tensor, dx: Tensor, tape: Tape) -> None:
        """Adds the input's gradient to `dx`."""
        gates, y, share, low = tape.take(_Shared)
        d_share = (d_out * y).sum(1, keepdim=True, dtype=torch.float32)
        dy = self.mlp.gradient_quantization.apply(d_out * share)
        dx += self.mlp.from_gates(self.mlp.to_gates(dy, gates, tape), lambda: x, tape)
        self.gate.backward(d_share * share * (1 - share.float()), x, low, dx, tape)


@dataclass(frozen=True)
class Mixture:
    """A replay takes the forward's routing, and stops at the gates: the backward needs none of the
    experts' outputs."""

    norm: Norm | NoNorm
    router: Router
    stacks: Stacks
    shared: SharedExpert | None
    is_normed_after: bool = False  # then the backward needs the update, and a replay does it all
    gradient_quantization = Quantization()  # it is quantized as it is gathered

    def forward(self, inputs: Stream, tape: Tape) -> Branch | None:
        experts = self.stacks.on(tape)
        wanted = experts.gate_up.input_quantization
        stream, normed = self.norm.after(inputs, wanted)
        shared = None
        if self.shared:
            own = self.shared.mlp.gate_up.input_quantization
            operand = normed if own == wanted else own.apply(normed.value)
            shared = beside(stream, partial(self.shared.forward, operand, tape))
        if tape.is_replay and not self.is_normed_after:
            choice, routing = tape.recall(Choice), tape.recall(Routing)
            gate_up_low, low = tape.recall(_Lows)
            gates, branch = experts.gate(normed, routing, gate_up_low)[0], None
        else:
            own_norm = self.router.norm
            choice = self.router.forward(own_norm.again(stream) if own_norm else normed.value, tape)
            routing = Routing.of(choice.chosen, experts.count)
            gates, gate_up_low = experts.gate(normed, routing)
            activated, low = experts.activate(gates, routing)
            weights = self.router.scaled(choice.weights, choice)
            routed = partial(experts.combine, activated, low, routing, weights)
            if not self.is_normed_after:
                tape.keep(choice, routing, _Lows(gate_up_low, low))
            branch = Branch(stream, routed)
        factors = shared() if shared else None  # A replay joins the side branch too.
        if factors and branch:
            branch = Branch.of(stream, lambda: routed().addcmul_(*factors))
        saved = _Saved(stream, normed.value if tape.is_replay else None)
        for record in (choice, routing, Kept(gates, gate_up_low, low), saved):
            tape.save(record)
        return branch

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        (stream, normed), kept = tape.take(_Saved), tape.take(Kept)
        routing, choice = tape.take(Routing), tape.take(Choice)
        normed = self.norm.again(stream) if normed is None else normed
        d_update, d_stream = gradient.update.value, gradient.stream
        weights = self.router.scaled(choice.weights, choice)
        found = self.stacks.on(tape).backward(d_update, normed, routing, weights, kept)
        del kept
        gate_up, down = self.stacks.indices
        tape.gradients[gate_up], tape.gradients[down] = found.gate_up, found.down
        if own_norm := self.router.norm:
            d_own = torch.zeros_like(stream)
            self.router.backward(found.weights, own_norm.again(stream), choice, d_own, tape)
            d_stream = own_norm.backward(d_own, stream, d_stream, Quantization()).value
        else:
            self.router.backward(found.weights, normed, choice, found.x, tape)
        if self.shared:
            self.shared.backward(d_update, normed, found.x, tape)
        return BranchGradient.of_sum(self.norm.backward(found.x, stream, d_stream, quantization))
