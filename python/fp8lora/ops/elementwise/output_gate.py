"""A mixer's output gate, in one pass with the quantizer that follows it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.backend import packed
from fp8lora.ops.elementwise import fused_reference as reference
from fp8lora.ops.elementwise.rotary import WARP_VALUES, aligned_heads
from fp8lora.ops.elementwise.stages import packed_if_any, use_row_kernel
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.general import write


class OutputGate(NamedTuple):
    """Each head, normed if there is a `weight`, times its gate's sigmoid or SiLU.

    `gates` is `[tokens, heads, dim]`, and `x` has as many heads, side by side.
    """

    weight: Tensor | None = None
    eps: float = 0.0
    is_silu: bool = False

    def forward(self, x: Tensor, gates: Tensor, quantization: Quantization) -> Operand:
        y = quantization.allocate(x.new_empty(*x.shape))
        if _use_kernel(x, gates, quantization):
            outputs = y.value, *quantization.launch_arguments(y)
            torch.ops._fp8lora.gate_heads.default(*self._launch_arguments(x, gates), *outputs)
        else:
            quantization.write(y, reference.gate_heads, x, gates, *self)
        return y

    def backward(self, dy: Tensor, x: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of `gates`."""
        if not _use_kernel(x, gates, Quantization()):
            both = x.new_empty(2, *gates.shape)
            write(both, reference.gate_heads_backward, dy, x, gates, *self)
            return both[0].flatten(1), both[1]
        results = x.new_empty(*x.shape), x.new_empty(*gates.shape)
        inputs = packed(dy), *self._launch_arguments(x, gates)
        torch.ops._fp8lora.gate_heads_backward.default(*inputs, *results)
        return results

    def _launch_arguments(self, x: Tensor, gates: Tensor) -> tuple:
        return packed(x), aligned_heads(gates), packed_if_any(self.weight), self.eps, self.is_silu


def _use_kernel(x: Tensor, gates: Tensor, quantization: Quantization) -> bool:
    dim = gates.shape[2]
    return use_row_kernel(x, quantization, dim % 8 == 0 and dim <= WARP_VALUES)
