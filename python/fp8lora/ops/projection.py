"""An FP8 weight and its adapter, in both directions: the one implementation of a linear layer.

The fused layers call it directly, and `torch.ops.fp8lora.linear`, which the sampler and
`FP8LoRALinear` use, is a shell around it. Its arguments are already checked.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.adapter.dropout import Dropout
from fp8lora.ops.adapter.low_rank import over_tokens, to_ranks
from fp8lora.ops.backend import cast
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import Activation
from fp8lora.ops.gemm import dense
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.gemm.reference import row_scales


class Stored(NamedTuple):
    """A weight, as the ops take it."""

    qdata: Tensor
    scale: Tensor
    block_size: Sequence[int]


class AdapterGradients(NamedTuple):
    low: Tensor
    a: Tensor | None
    b: Tensor | None


class Adapter(NamedTuple):
    """It adds `low @ b.T` to a projection, where `low = dropout(x) @ a.T`."""

    a: Tensor  # [R, K], best column-major
    b: Tensor  # [N, R]
    dropout: Dropout | None = None
    # An int32 that is 0 before each `down`, and lets the GEMM run beside it. It promises that the
    # weight and `a` are settled, and that the GEMM's other inputs are older than `down`.
    signal: Tensor | None = None

    def down(self, x: Tensor) -> Tensor:
        if self.dropout:
            return self.dropout.down(x, self.a)
        return to_ranks(x, self.a.t(), self.signal)

    def gradients(
        self, dy: Tensor, x: Tensor | None, low: Tensor | None, gated_by: Activation | None = None
    ) -> AdapterGradients:
        """`x` is needed only for the gradient of `a`, and `low` only for that of `b`.

        With `gated_by`, the adapter's input was `swiglu(x)` with that activation.
        """
        d_low, da = to_ranks(dy, self.b), None
        db = None if low is None else over_tokens(dy, low)
        if x is not None and self.dropout:
            x = stages.swiglu(x, Quantization(), gated_by).value if gated_by else x
            da = self.dropout.a_gradient(x, d_low)
        elif x is not None:
            da = over_tokens(x, d_low, gated_by).t()
        return AdapterGradients(d_low, da, db)


def backward_quantization(scale: Tensor, block_size: Sequence[int], rows: int) -> Quantization:
    """How `gemm_backward` wants an FP8 gradient, for a weight with `rows` rows.

    It gets one scale a token. Row scales lie along the reduction, so they are folded in first.
    """
    if scale.shape[1] > 1:
        return Quantization(group=rows)
    return Quantization(group=rows, column_scale=row_scales(scale, block_size, rows))


class Projection:
    """Weights that share an input. There is one part, unless they cannot be read as one matrix."""

    def __init__(
        self,
        parts: Sequence[Stored],
        bias: Tensor | None = None,
        activations: str = "fp8",
        backward: str = "exact",
        activation_bound: float | None = None,
    ) -> None:
        self.parts, self.bias = parts, bias
        self._quantizes_gradient = backward == "fp8"
        group = parts[0].block_size[1] if activations == "fp8" else 0
        self.input_quantization = Quantization(group, None, activation_bound)

    @cached_property
    def gradient_quantization(self) -> Quantization:
        """Separate parts quantize their own columns of the gradient."""
        return Quantization() if self.parts[1:] else self._gradient_quantization(self.parts[0])

    def forward(
        self,
        x: Operand,
        adapter: Adapter | None = None,
        low: Tensor | None = None,
        onto: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapter's `low`, which is computed from `x` unless it is given.

        With `onto`, the output is added to that in place, and the sum is returned.
        """
        (values, scales), dtype = x.for_gemm(), x.value.dtype
        if adapter and low is None:
            low = adapter.down(x.value)
        up, signal = (adapter.b, adapter.signal) if adapter else (None, None)
        if not self.parts[1:]:
            y = dense.multiply(
                values, scales, *self.parts[0], self.bias, low, up, signal=signal, onto=onto
            )
            return cast(y, dtype), low
        pieces = zip(self.parts, self._by_part(self.bias), self._by_part(up), strict=True)
        outputs = [dense.multiply(values, scales, *part, bias, low, b) for part, bias, b in pieces]
        y = torch.cat([cast(output, dtype) for output in outputs], 1)
        return y if onto is None else onto.add_(y), low

    def backward(
        self, dy: Operand, adapter: Adapter | None = None, d_low: Tensor | None = None
    ) -> Tensor:
        """The gradient of the input."""
        if adapter is None or d_low is None:
            return self._backward_gemms(dy)
        a_transposed = adapter.a.t()
        if adapter.dropout is None:
            return self._backward_gemms(dy, d_low, a_transposed)
        dx = self._backward_gemms(dy)
        adapter.dropout.add_x_gradient(dx, d_low, a_transposed)
        return dx

    def _backward_gemms(
        self, dy: Operand, low: Tensor | None = None, up: Tensor | None = None
    ) -> Tensor:
        def multiply(dy: Operand, part: Stored, low: Tensor | None, up: Tensor | None) -> Tensor:
            values, scales = dy.for_gemm()
            return dense.multiply(values, scales, *part, None, low, up, backward=True)

        first, *others = [dy]
        if self.parts[1:]:
            columns = dy.value.split([part.qdata.shape[0] for part in self.parts], 1)
            quantizations = map(self._gradient_quantization, self.parts)
            first, *others = map(Quantization.apply, quantizations, columns)
        dx = multiply(first, self.parts[0], low, up)
        for operand, part in zip(others, self.parts[1:], strict=True):
            dx += multiply(operand, part, None, None)
        return cast(dx, dy.value.dtype)

    def _gradient_quantization(self, part: Stored) -> Quantization:
        if not self._quantizes_gradient:
            return Quantization()
        return backward_quantization(part.scale, part.block_size, part.qdata.shape[0])

    def _by_part(self, rows: Tensor | None) -> Sequence[Tensor | None]:
        if rows is None:
            return [None] * len(self.parts)
        return rows.split([part.qdata.shape[0] for part in self.parts])
