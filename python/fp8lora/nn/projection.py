"""Linear layers that share an input, run as one GEMM on operands that are already quantized."""

# mypy cannot follow a call that unpacks more than one tuple.
# mypy: disable-error-code="arg-type, call-arg"

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..ops.gemm import multiply
from ..ops.linear import backward_quantization
from ..ops.quantize import Quantization, quantize_activations
from ..tensor import FP8Tensor
from .storage import Stored, join_stored


class Operand(NamedTuple):
    """Activations or a gradient `[tokens, width]`, with an FP8 copy if its GEMM asked for one."""

    value: Tensor
    q: Tensor | None = None
    scale: Tensor | None = None

    @classmethod
    def quantized(cls, value: Tensor, quantization: Quantization) -> Self:
        if not quantization.group:
            return cls(value)
        return cls(value, *quantize_activations(value, *quantization))

    def for_gemm(self) -> tuple[Tensor, Tensor | None]:
        if self.q is None or self.q.shape[1] == 0:
            return self.value, None
        return self.q, self.scale


class Adapter(NamedTuple):
    """A packed `a [R, K]` and `b [N, R]`, or None for both."""

    a: Tensor | None
    b: Tensor | None

    def down(self, x: Tensor) -> Tensor | None:
        return None if self.a is None else torch.nn.functional.linear(x, self.a)

    def a_transposed(self) -> Tensor | None:
        """`a` as the backward GEMM's up-projection."""
        return None if self.a is None else self.a.t().contiguous()

    def gradients(
        self, dy: Tensor, x: Tensor | None, low: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of `low`, `a` and `b`."""
        if self.b is None or x is None or low is None:
            return None, None, None
        d_low = dy.mm(self.b)
        return d_low, d_low.t().mm(x), dy.t().mm(low)


class Projection:
    """It has one part, unless the weights' storage or blocks cannot be joined."""

    def __init__(self, weights: Sequence[FP8Tensor], biases: Sequence[Tensor]) -> None:
        first, joined = weights[0], join_stored(weights)
        self.parts = [joined] if joined else [(w.qdata, w.scale, w.block_size) for w in weights]
        self.bias = torch.cat(list(biases)) if biases else None
        self.quantizes_gradient = first.backward == "fp8"
        group = first.block_size[1] if first.activations == "fp8" else 0
        self.input_quantization = Quantization(group, None, first.activation_bound)

    def _gradient_quantization(self, part: Stored) -> Quantization:
        qdata, scale, block_size = part
        if not self.quantizes_gradient:
            return Quantization()
        return backward_quantization(scale, block_size, qdata.shape[0])

    @cached_property
    def gradient_quantization(self) -> Quantization:
        """Separate parts quantize their own columns of the gradient."""
        return Quantization() if self.parts[1:] else self._gradient_quantization(self.parts[0])

    def _split(self, tensor: Tensor, dim: int = 0) -> Sequence[Tensor]:
        return tensor.split([qdata.shape[0] for qdata, _, _ in self.parts], dim)

    def forward(self, x: Operand, low: Tensor | None, up: Tensor | None) -> Tensor:
        operand, dtype = x.for_gemm(), x.value.dtype
        if len(self.parts) == 1:
            return multiply(*operand, *self.parts[0], self.bias, low, up).to(dtype)
        absent = [None] * len(self.parts)
        biases, ups = (absent if whole is None else self._split(whole) for whole in (self.bias, up))
        pieces = zip(self.parts, biases, ups, strict=True)
        return torch.cat(
            [multiply(*operand, *w, bias, low, b).to(dtype) for w, bias, b in pieces], 1
        )

    def backward(self, dy: Operand, d_low: Tensor | None, a_transposed: Tensor | None) -> Tensor:
        """The gradient of the input."""
        first, *others = [dy]
        if len(self.parts) > 1:
            quantizations = map(self._gradient_quantization, self.parts)
            first, *others = map(Operand.quantized, self._split(dy.value, 1), quantizations)
        dx = multiply(*first.for_gemm(), *self.parts[0], None, d_low, a_transposed, backward=True)
        for columns, part in zip(others, self.parts[1:], strict=True):
            dx += multiply(*columns.for_gemm(), *part, backward=True)
        return dx.to(dy.value.dtype)
