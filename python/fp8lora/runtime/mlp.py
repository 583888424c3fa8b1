"""The gated MLP, with the norm before it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..interop.modules import keeps_graph
from ..ops import stages
from ..ops.fused_reference import Activation
from ..ops.quantize import Quantization
from .parts import Linear, NoNorm, Norm
from .sublayer import Branch, BranchGradient, Tape


class _Saved(NamedTuple):
    stream: Tensor
    gates: Tensor


@dataclass(frozen=True)
class GatedMLP:
    """The activation is neither saved nor replayed: `down`'s adapter computes it as it reads."""

    norm: Norm | NoNorm
    gate_up: Linear
    activation: Activation
    down: Linear
    is_normed_after: bool  # then the backward needs the update itself

    @property
    def gradient_quantization(self) -> Quantization:
        return self.down.projection.gradient_quantization

    def forward(self, inputs: Branch, tape: Tape) -> Branch | None:
        stream, normed = self.norm.after(inputs, self.gate_up.input_quantization)
        gates = self.gate_up.forward(normed, tape)
        del normed
        branch = None
        if tape.is_replay and not self.is_normed_after:
            self.down.replay_branch(tape)
        else:
            activated = stages.swiglu(gates, self.down.input_quantization, self.activation)
            branch = self.down.branch(stream, activated, tape)
        tape.save(_Saved(stream, gates))
        return branch

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        stream, gates = tape.take(_Saved)
        self.down.adapter_backward(gradient.update, tape, gates.detach, self.activation)
        d_activated = self.down.input_backward(gradient.update, tape)
        gates = gates.clone() if keeps_graph() and not tape.is_replay else gates
        wanted = self.gate_up.projection.gradient_quantization
        d_gates = stages.swiglu_backward(d_activated, gates, wanted, self.activation, in_place=True)
        del d_activated, gates
        self.gate_up.adapter_backward(d_gates, tape, lambda: self.norm.again(stream))
        d_normed = self.gate_up.input_backward(d_gates, tape)
        del d_gates
        d_stream = self.norm.backward(d_normed, stream, gradient.stream, quantization)
        return BranchGradient.of_sum(d_stream)
