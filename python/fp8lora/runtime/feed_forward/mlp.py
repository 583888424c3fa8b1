"""The gated MLP, with the norm before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fp8lora.interop.modules import keeps_graph
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import Activation
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.runtime.parts import Linear, NoNorm, Norm
from fp8lora.runtime.sublayer import Branch, BranchGradient, Stream, Tape


class _Saved(NamedTuple):
    stream: Tensor
    gates: Tensor


class _Update(NamedTuple):
    update: Tensor


@dataclass(frozen=True)
class Gated:
    """The activation is neither saved nor replayed: `down`'s adapter computes it as it reads."""

    gate_up: Linear
    activation: Activation
    down: Linear

    @property
    def gradient_quantization(self) -> Quantization:
        return self.down.projection.gradient_quantization

    def activate(self, gates: Tensor) -> Operand:
        return stages.swiglu(gates, self.down.input_quantization, self.activation)

    def to_gates(self, dy: Operand, gates: Tensor, tape: Tape) -> Operand:
        """The first half of the backward: the gradient of `gates`, which it may overwrite."""
        self.down.adapter_backward(dy, tape, gates.detach, self.activation)
        d_activated = self.down.input_backward(dy, tape)
        gates = gates.clone() if keeps_graph() and not tape.is_replay else gates
        wanted = self.gate_up.projection.gradient_quantization
        return stages.swiglu_backward(d_activated, gates, wanted, self.activation, in_place=True)

    def from_gates(self, d_gates: Operand, x: Callable[[], Tensor], tape: Tape) -> Tensor:
        """The second half: the gradient of `x`."""
        self.gate_up.adapter_backward(d_gates, tape, x)
        return self.gate_up.input_backward(d_gates, tape)


@dataclass(frozen=True)
class GatedMLP(Gated):
    norm: Norm | NoNorm
    is_normed_after: bool  # then the backward needs the update itself

    def forward(self, inputs: Stream, tape: Tape) -> Branch | None:
        stream, normed = self.norm.after(inputs, self.gate_up.input_quantization)
        gates = self.gate_up.forward(normed, tape)
        del normed
        keeps, branch = self.is_normed_after and tape.keeps_costly, None
        if tape.is_replay and (keeps or not self.is_normed_after):
            self.down.replay_branch(tape)
        else:
            branch = self.down.branch(stream, self.activate(gates), tape)
        if keeps:
            if branch:
                tape.keep(kept := _Update(branch.finish()))
            else:
                kept = tape.recall(_Update)
            branch = Branch.of(stream, lambda: kept.update)
        tape.save(_Saved(stream, gates))
        return branch

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        stream, gates = tape.take(_Saved)
        d_gates = self.to_gates(gradient.update, gates, tape)
        del gates
        d_normed = self.from_gates(d_gates, lambda: self.norm.again(stream), tape)
        del d_gates
        d_stream = self.norm.backward(d_normed, stream, gradient.stream, quantization)
        return BranchGradient.of_sum(d_stream)
