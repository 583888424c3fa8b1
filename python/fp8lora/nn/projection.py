"""Linear layers that share an input, run as one GEMM on operands that are already quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..ops.linear import backward_quantization
from ..ops.quantize import Quantization
from ..tensor import FP8Tensor
from .linear import FP8Linear
from .storage import join_weights

ops = torch.ops.fp8lora


class Operand(NamedTuple):
    """Activations or a gradient `[tokens, width]`, with an FP8 copy if its GEMM asked for one."""

    value: Tensor
    q: Tensor | None = None
    scale: Tensor | None = None

    @classmethod
    def quantized(cls, value: Tensor, quantization: Quantization) -> Self:
        if not quantization.group:
            return cls(value)
        return cls(value, *ops.quantize_activations(value, *quantization))

    def for_gemm(self) -> tuple[Tensor, Tensor | None]:
        if self.q is None or self.q.shape[1] == 0:
            return self.value, None
        return self.q, self.scale


class Adapter(NamedTuple):
    """What `pack_adapters` returns."""

    a: Tensor | None
    b: Tensor | None

    def down(self, x: Tensor) -> Tensor | None:
        return None if self.a is None else x @ self.a.t()

    def gradients(
        self, dy: Tensor, x: Tensor | None, low: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of `low`, `a` and `b`."""
        if self.b is None or x is None or low is None:
            return None, None, None
        d_low = dy @ self.b
        return d_low, d_low.t() @ x, dy.t() @ low


def _gradient_quantization(weight: FP8Tensor) -> Quantization:
    if weight.backward == "exact":
        return Quantization()
    return backward_quantization(weight.scale, weight.block_size, weight.qdata.shape[0])


@dataclass
class Projection:
    """`weights` has one entry, unless the layers' storage or blocks cannot be joined."""

    weights: list[FP8Tensor]
    bias: Tensor | None

    @classmethod
    def of(cls, layers: Sequence[FP8Linear]) -> Self:
        weights = [layer.weight for layer in layers]
        joined = join_weights(weights)
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return cls(weights if joined is None else [joined], bias)

    @property
    def input_quantization(self) -> Quantization:
        w = self.weights[0]
        group = w.block_size[1] if w.activations == "fp8" else 0
        return Quantization(group, None, w.activation_bound)

    @property
    def gradient_quantization(self) -> Quantization:
        return _gradient_quantization(self.weights[0]) if len(self.weights) == 1 else Quantization()

    def _split(self, tensor: Tensor | None, dim: int = 0) -> Sequence[Tensor | None]:
        if tensor is None or len(self.weights) == 1:
            return [tensor] * len(self.weights)
        return tensor.split([w.qdata.shape[0] for w in self.weights], dim)

    def forward(self, x: Operand, low: Tensor | None, up: Tensor | None) -> Tensor:
        parts = [
            ops.gemm(*x.for_gemm(), w.qdata, w.scale, w.block_size, bias, low, rows, x.value.dtype)
            for w, bias, rows in zip(
                self.weights, self._split(self.bias), self._split(up), strict=True
            )
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def backward(self, dy: Operand, d_low: Tensor | None, down: Tensor | None) -> Tensor:
        """The gradient of the input."""

        def multiply(w: FP8Tensor, part: Operand, *adapter: Tensor | None) -> Tensor:
            weight = (w.qdata, w.scale, w.block_size)
            return ops.gemm_backward(*part.for_gemm(), *weight, *adapter, dy.value.dtype)

        parts = [dy]
        if len(self.weights) > 1:
            parts = [
                Operand.quantized(columns, _gradient_quantization(w))  # type: ignore[arg-type]
                for w, columns in zip(self.weights, self._split(dy.value, dim=1), strict=True)
            ]
        dx = multiply(self.weights[0], parts[0], d_low, None if down is None else down.t())
        for w, part in zip(self.weights[1:], parts[1:], strict=True):
            dx += multiply(w, part, None, None)
        return dx
