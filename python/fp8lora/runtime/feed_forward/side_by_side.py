"""Feed-forwards that read the same stream, and whose updates add up."""

from collections.abc import Sequence
from dataclasses import dataclass

from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.runtime.run import walk, walk_back
from fp8lora.runtime.sublayer import Branch, BranchGradient, Sublayer, Tape, total


@dataclass(frozen=True)
class SideBySide:
    first: Sequence[Sublayer]
    second: Sequence[Sublayer]
    gradient_quantization = Quantization()

    def forward(self, inputs: Branch, tape: Tape) -> Branch:
        stream = total(inputs)
        first, second = (walk(row, stream, tape).finish() for row in (self.first, self.second))
        return Branch.of(stream, lambda: first + second)

    def backward(
        self, gradient: BranchGradient, tape: Tape, quantization: Quantization
    ) -> BranchGradient:
        d_update, d_stream = gradient
        for row in (self.second, self.first):
            d_stream = walk_back(row, BranchGradient(d_update, d_stream), tape).stream
        return BranchGradient.of_sum(quantization.apply(d_stream))
