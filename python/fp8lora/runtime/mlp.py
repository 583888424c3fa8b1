"""The gated MLP, with the norm before it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..interop.modules import keeps_graph
from ..ops import stages
from ..ops.quantize import Operand, Quantization
from .parts import Linear, Norm
from .sublayer import Branch, Tape


class _Saved(NamedTuple):
    stream: Tensor
    gates: Tensor


@dataclass(frozen=True)
class GatedMLP:
    """The activation is neither saved nor replayed: `down`'s adapter computes it as it reads."""

    norm: Norm
    gate_up: Linear
    down: Linear

    @property
    def gradient_quantization(self) -> Quantization:
        return self.down.projection.gradient_quantization

    def forward(self, inputs: Branch, tape: Tape) -> Branch | None:
        stream, normed = self.norm.after(inputs, self.gate_up.input_quantization)
        gates = self.gate_up.forward(normed, tape)
        del normed
        branch = None
        if tape.is_replay:
            self.down.replay_branch(tape)
        else:
            activated = stages.swiglu(gates, self.down.input_quantization)
            branch = self.down.branch(stream, activated, tape)
        tape.save(_Saved(stream, gates))
        return branch

    def backward(self, gradient: Operand, tape: Tape, quantization: Quantization) -> Operand:
        stream, gates = tape.take(_Saved)
        self.down.adapter_backward(gradient, tape, gates.detach, is_gated=True)
        d_activated = self.down.input_backward(gradient, tape)
        gates = gates.clone() if keeps_graph() and not tape.is_replay else gates
        wanted = self.gate_up.projection.gradient_quantization
        d_gates = stages.swiglu_backward(d_activated, gates, wanted, in_place=True)
        del d_activated, gates
        self.gate_up.adapter_backward(d_gates, tape, lambda: self.norm.again(stream))
        d_normed = self.gate_up.input_backward(d_gates, tape)
        del d_gates
        return self.norm.backward(d_normed, stream, gradient.value, quantization)
