"""An FP8 weight and its adapter, in both directions: the one implementation of a linear layer.

The fused layers call it directly, and `torch.ops.fp8lora.linear`, which the sampler and
`FP8LoRALinear` use, is a shell around it. Its arguments are already checked.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from . import gemm
from .backend import aligned
from .dropout import Dropout
from .quantize import Quantization, quantize_activations
from .tiles import DECODE_TOKENS


class Stored(NamedTuple):
    """A weight, as the ops take it."""

    qdata: Tensor
    scale: Tensor
    block_size: Sequence[int]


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


class AdapterGradients(NamedTuple):
    low: Tensor
    a: Tensor | None
    b: Tensor | None


class Adapter(NamedTuple):
    """It adds `low @ b.T` to a projection, where `low = dropout(x) @ a.T`."""

    a: Tensor  # [R, K]
    b: Tensor  # [N, R]
    dropout: Dropout | None = None

    def down(self, x: Tensor) -> Tensor:
        if self.dropout:
            return self.dropout.down(x, self.a)
        # With `out`, autocast leaves the dtype alone.
        return torch.mm(x, self.a.t(), out=x.new_empty((x.shape[0], self.a.shape[0])))

    def gradients(self, dy: Tensor, x: Tensor | None, low: Tensor | None) -> AdapterGradients:
        """`x` is needed only for the gradient of `a`, and `low` only for that of `b`."""
        d_low, da = dy.mm(self.b), None
        if x is not None:
            da = self.dropout.a_gradient(x, d_low) if self.dropout else d_low.t().mm(x)
        return AdapterGradients(d_low, da, None if low is None else dy.t().mm(low))


def backward_quantization(scale: Tensor, block_size: Sequence[int], rows: int) -> Quantization:
    """How `gemm_backward` wants an FP8 gradient, for a weight with `rows` rows.

    It gets one scale a token. Row scales lie along the reduction, so they are folded in first.
    """
    if scale.shape[1] > 1:
        return Quantization(group=rows)
    row_scales = scale.expand(-1, min(block_size[0], rows)).flatten()[:rows]
    return Quantization(group=rows, column_scale=row_scales)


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

    @property
    def gradient_quantization(self) -> Quantization:
        """Separate parts quantize their own columns of the gradient."""
        return Quantization() if self.parts[1:] else self._gradient_quantization(self.parts[0])

    def forward(
        self, x: Operand, adapter: Adapter | None = None, low: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapter's `low`, which is computed from `x` unless it is given."""
        (values, scales), dtype = x.for_gemm(), x.value.dtype
        if adapter and low is None:
            if self._overlaps_down(x, adapter):
                low = x.value.new_empty((values.shape[0], adapter.a.shape[0]))
                factors = aligned(x.value), aligned(adapter.a)
                y = gemm.launch(
                    values, scales, *self.parts[0], self.bias, low, adapter.b, low_factors=factors
                )
                return y, low
            low = adapter.down(x.value)
        biases, ups = self._by_part(self.bias), self._by_part(adapter.b if adapter else None)
        outputs = [
            gemm.multiply(values, scales, *part, bias, low, up).to(dtype)
            for part, bias, up in zip(self.parts, biases, ups, strict=True)
        ]
        return torch.cat(outputs, 1) if outputs[1:] else outputs[0], low

    def backward(
        self, dy: Operand, adapter: Adapter | None = None, d_low: Tensor | None = None
    ) -> Tensor:
        """The gradient of the input."""
        if adapter is None or d_low is None:
            return self._backward_gemms(dy)
        a_transposed = adapter.a.t().contiguous()
        if adapter.dropout is None:
            return self._backward_gemms(dy, d_low, a_transposed)
        dx = self._backward_gemms(dy)
        adapter.dropout.add_x_gradient(dx, d_low, a_transposed)
        return dx

    def _backward_gemms(
        self, dy: Operand, low: Tensor | None = None, up: Tensor | None = None
    ) -> Tensor:
        first, *others = [dy]
        if self.parts[1:]:
            columns = dy.value.split([part.qdata.shape[0] for part in self.parts], 1)
            quantizations = map(self._gradient_quantization, self.parts)
            first, *others = map(Operand.quantized, columns, quantizations)
        dx = gemm.multiply(*first.for_gemm(), *self.parts[0], None, low, up, backward=True)
        for operand, part in zip(others, self.parts[1:], strict=True):
            dx += gemm.multiply(*operand.for_gemm(), *part, backward=True)
        return dx.to(dy.value.dtype)

    def _gradient_quantization(self, part: Stored) -> Quantization:
        if not self._quantizes_gradient:
            return Quantization()
        return backward_quantization(part.scale, part.block_size, part.qdata.shape[0])

    def _by_part(self, rows: Tensor | None) -> Sequence[Tensor | None]:
        if rows is None or not self.parts[1:]:
            return [rows] * len(self.parts)
        return rows.split([part.qdata.shape[0] for part in self.parts])

    def _overlaps_down(self, x: Operand, adapter: Adapter) -> bool:
        """With few tokens, the down-projection runs while the GEMM streams the weight."""
        if x.value.shape[0] > DECODE_TOKENS or adapter.dropout or self.parts[1:]:
            return False
        if x.value.dtype != torch.bfloat16 or adapter.a.shape[0] % gemm.RANK_MULTIPLE:
            return False
        qdata, _, block_size = self.parts[0]
        return gemm.has_kernel(qdata, block_size, x.for_gemm()[1] is not None, backward=False)
