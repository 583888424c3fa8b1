"""The gated MLP, with the norm before it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..interop.modules import keeps_graph
from ..ops import fused
from ..ops.projection import Operand
from ..ops.quantize import Quantization
from .parts import Linear, Norm
from .sublayer import Branch, Tape


class _Saved(NamedTuple):
    stream: Tensor
    gates: Tensor


@dataclass(frozen=True)
class GatedMLP:
    norm: Norm
    gate_up: Linear
    down: Linear

    @property
    def indices(self) -> list[int]:
        return [self.gate_up.index, self.down.index]

    @property
    def gradient_quantization(self) -> Quantization:
        return self.down.projection.gradient_quantization

    def forward(self, inputs: Branch, tape: Tape) -> Branch:
        stream, normed = self.norm.after(inputs, self.gate_up.input_quantization)
        gates = self.gate_up.forward(normed, tape)
        del normed
        tape.save(_Saved(stream, gates))
        activated = Operand(*fused.swiglu(gates, *self.down.input_quantization))
        return self.down.branch(stream, activated, tape)

    def backward(self, gradient: Operand, tape: Tape, quantization: Quantization) -> Operand:
        self.down.adapter_backward(gradient, tape)
        d_activated = self.down.input_backward(gradient, tape)
        stream, gates = tape.take(_Saved)
        gates = gates.clone() if keeps_graph() else gates
        wanted = self.gate_up.projection.gradient_quantization
        d_gates = Operand(*fused.swiglu_backward_in_place(d_activated, gates, wanted))
        del d_activated, gates
        self.gate_up.adapter_backward(d_gates, tape, lambda: self.norm.again(stream))
        d_normed = self.gate_up.input_backward(d_gates, tape)
        del d_gates
        return self.norm.backward(d_normed, stream, gradient.value, quantization)
