"""What may be done to an update before it is added to the stream."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.parallel.ranks import Ranks
from fp8lora.runtime.parts import Norm
from fp8lora.runtime.sublayer import Branch, BranchGradient, Tape


class _Saved(NamedTuple):
    update: Tensor


@dataclass(frozen=True)
class SummedUpdate:
    """Of a split sublayer. The norm before that one sums in the backward."""

    ranks: Ranks
    gradient_quantization = Quantization()

    def forward(self, inputs: Branch | None, tape: Tape) -> Branch | None:
        return inputs and Branch.of(inputs.stream, lambda: self.ranks.sum(inputs.finish()))

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        return BranchGradient(quantization.apply(gradient.update.value), gradient.stream)


@dataclass(frozen=True)
class NormedUpdate:
    norm: Norm
    gradient_quantization = Quantization()

    def forward(self, inputs: Branch, tape: Tape) -> Branch:
        update = inputs.finish()
        tape.save(_Saved(update))
        return Branch.of(inputs.stream, lambda: self.norm.again(update))

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        (update,) = tape.take(_Saved)
        d_update = self.norm.backward(gradient.update.value, update, None, quantization)
        return BranchGradient(d_update, gradient.stream)


@dataclass(frozen=True)
class UpdateAlone:
    """Puts zeros in the stream's place, so that the branch's sum is its update."""

    gradient_quantization = Quantization()

    def forward(self, inputs: Branch, tape: Tape) -> Branch:
        return Branch(torch.zeros_like(inputs.stream), inputs.finish)

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        d_update = gradient.update.value
        return BranchGradient(quantization.apply(d_update), torch.zeros_like(d_update))


@dataclass(frozen=True)
class ScaledUpdate:
    multiplier: float
    gradient_quantization = Quantization()

    def forward(self, inputs: Branch | None, tape: Tape) -> Branch | None:
        """A replay has no final branch."""
        if inputs is None:
            return None
        return Branch.of(inputs.stream, lambda: inputs.finish() * self.multiplier)

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        d_update = quantization.apply(gradient.update.value * self.multiplier)
        return BranchGradient(d_update, gradient.stream)
