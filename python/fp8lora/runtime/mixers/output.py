"""The sublayer in which every mixer ends."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fp8lora.ops.elementwise.output_gate import OutputGate
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.runtime.parts import Linear
from fp8lora.runtime.sublayer import Branch, BranchGradient, Tape


class _Saved(NamedTuple):
    x: Tensor
    gates: Tensor | None = None


@dataclass(frozen=True)
class MixerOutput:
    """From `(mixed, stream)`, and any gates, to the branch that projects the one onto the other."""

    output: Linear
    gate: OutputGate | None = None

    @property
    def gradient_quantization(self) -> Quantization:
        return self.output.projection.gradient_quantization

    def forward(self, inputs: tuple[Tensor, ...], tape: Tape) -> Branch:
        mixed, stream, *gates = inputs
        saved = _Saved(mixed, *gates)
        operand = self._gated(saved, self.output.input_quantization)
        branch = self.output.branch(stream, operand, tape)
        tape.save(saved)
        return branch

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> tuple[Tensor, ...]:
        mixed, gates = saved = tape.take(_Saved)
        d_update, d_stream = gradient
        self.output.adapter_backward(
            d_update, tape, lambda: self._gated(saved, Quantization()).value
        )
        d_gated = self.output.input_backward(d_update, tape)
        if self.gate is None or gates is None:
            return d_gated, d_stream
        d_mixed, d_gates = self.gate.backward(d_gated, mixed, gates)
        return d_mixed, d_stream, d_gates

    def _gated(self, inputs: _Saved, quantization: Quantization) -> Operand:
        if self.gate is None or inputs.gates is None:
            return quantization.apply(inputs.x)
        return self.gate.forward(inputs.x, inputs.gates, quantization)
