"""From tokens to rows that are sorted by expert, and back. Nothing here waits for the device.

A `Quantization` of rows has a `column_scale` for each expert, `[experts, width]`.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fp8lora.ops.backend import cast, has_kernels, packed
from fp8lora.ops.checks import FP8
from fp8lora.ops.elementwise import fused_reference
from fp8lora.ops.elementwise.fused_reference import Activation
from fp8lora.ops.elementwise.stages import packed_if_any, use_row_kernel
from fp8lora.ops.gemm import reference
from fp8lora.ops.gemm.quantize import Operand, Quantization, allocate_scales
from fp8lora.ops.general import write

_MAX_GATHERED_WIDTH = 8192  # a thread for each vector


class ThroughGates(NamedTuple):
    """The backward of `weight * swiglu(gates)`, row by row."""

    d_gates: Operand
    d_weights: Tensor  # [tokens, choices], in fp32
    weighted: Tensor  # its forward again
    weighted_low: Tensor | None  # and the next adapter's `low` of that


class Rows(NamedTuple):
    """What a grouped GEMM reads, and what its adapter reads: `source`, or `source[tokens]`."""

    values: Tensor
    scale: Tensor | None
    source: Tensor
    tokens: Tensor | None = None

    @classmethod
    def of(cls, operand: Operand) -> Self:
        return cls(*operand.for_gemm(), operand.value)


class Routing(NamedTuple):
    """There is a row for each choice of each token. An expert's rows keep the tokens' order."""

    choices: Tensor  # [rows]: each one's index in the flattened choices
    tokens: Tensor  # [rows]
    experts: Tensor  # [rows]
    places: Tensor  # [tokens, choices]: each choice's row
    ends: Tensor  # [experts], int32

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> Self:
        """`chosen [tokens, choices]` holds experts' numbers, below `count`."""
        chosen = cast(chosen, torch.int64)
        if not (chosen.numel() and has_kernels(chosen.device)):
            return cls(*_sort(chosen, count))
        by_row = (chosen.new_empty(chosen.numel()) for _ in range(3))
        places, ends = chosen.new_empty(chosen.shape), chosen.new_empty(count, dtype=torch.int32)
        routing = cls._make((*by_row, places, ends))
        torch.ops._fp8lora.sort_choices.default(packed(chosen), *routing)
        return routing

    def by_row(self, weights: Tensor) -> Tensor:
        """From `[tokens, choices]` to `[rows, 1]`."""
        return weights.flatten()[self.choices, None]

    def spread(self, x: Operand) -> Rows:
        """Each row's token of `x [tokens, width]`."""
        values, scale = x.for_gemm()
        if use_row_kernel(x.value, Quantization(), values.shape[1] % 16 == 0):
            y = values.new_empty(self.tokens.shape[0], values.shape[1])
            y_scale = None if scale is None else allocate_scales(y, scale.shape[1])
            torch.ops._fp8lora.spread.default(packed(values), scale, self.places, y, y_scale)
        elif scale is None:
            y, y_scale = values[self.tokens], None
        else:
            y, y_scale = values.view(torch.uint8)[self.tokens].view(FP8), scale[self.tokens]
        return Rows(y, y_scale, x.value, self.tokens)

    def gather(self, x: Tensor, quantization: Quantization) -> Rows:
        """The same, for an `x` that has yet to be quantized."""
        if quantization.column_scale is None:
            return self.spread(quantization.apply(x))
        fits = x.shape[1] <= min(quantization.group, _MAX_GATHERED_WIDTH)
        if use_row_kernel(x, quantization, fits):
            rows = quantization.allocate(x[:1].expand(self.tokens.shape[0], -1))  # for its shape
            outputs = quantization.launch_arguments(rows)
            torch.ops._fp8lora.gather.default(packed(x), self.tokens, self.ends, *outputs)
        else:
            rows = self._quantize(x.index_select(0, self.tokens), quantization)
        return Rows(*rows.for_gemm(), x, self.tokens)

    def combine(
        self, rows: Tensor, weights: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        """Each token's rows, times its `weights [tokens, choices]`, summed in fp32.

        With `onto`, the rounded sum is added to that in place.
        """
        shape = self.places.shape[0], rows.shape[1]
        if not use_row_kernel(rows, Quantization()):
            write(out := rows.new_empty(shape), _weighted_sum, rows, self.places, weights)
            return out if onto is None else onto.add_(out)
        out, adds = rows.new_empty(shape) if onto is None else onto, onto is not None
        weights = None if weights is None else packed(cast(weights, torch.float32))
        torch.ops._fp8lora.combine.default(packed(rows), self.places, weights, adds, out)
        return out

    def swiglu_backward(
        self,
        dy: Tensor,
        gates: Tensor,
        weights: Tensor,
        low: Tensor | None,
        how: Quantization,
        activation: Activation,
    ) -> ThroughGates:
        """`low [rows, R]` is of the activation with no weights. Ranks come in multiples of 8."""
        if not use_row_kernel(gates, how, dy.shape[1] % 8 == 0):
            y, own = fused_reference.swiglu(gates, activation), self.by_row(weights).float()
            values = gates.new_empty(gates.shape)
            write(values, fused_reference.swiglu_backward, dy * own, gates, activation)
            d_weights = (dy * y).sum(1)[self.places]
            weighted = (y * own).to(gates.dtype), None if low is None else (low * own).to(low.dtype)
            return ThroughGates(self._quantize(values, how), d_weights, *weighted)
        weights = packed(weights.float())
        d_gates = how.allocate(gates.new_empty(gates.shape))
        d_weights = weights.new_empty(weights.shape)
        weighted = dy.new_empty(dy.shape), None if low is None else low.new_empty(low.shape)
        inputs = packed(dy), packed(gates), *activation, self.choices, self.experts, weights
        outputs = d_weights, *weighted, d_gates.value, *how.launch_arguments(d_gates)
        torch.ops._fp8lora.routed_swiglu_backward.default(*inputs, packed_if_any(low), *outputs)
        return ThroughGates(d_gates, d_weights, *weighted)

    def _quantize(self, rows: Tensor, quantization: Quantization) -> Operand:
        group, scales, bound = quantization
        if scales is None:
            return quantization.apply(rows)
        own = scales[self.experts]
        return Operand(rows, *reference.quantize_activations(rows, group, own, bound))


def _sort(chosen: Tensor, count: int) -> tuple[Tensor, ...]:
    experts, choices = chosen.flatten().sort(stable=True)
    rows = torch.arange(len(choices), device=chosen.device)
    places = torch.empty_like(rows).scatter_(0, choices, rows).view(chosen.shape)
    numbers = torch.arange(count, device=chosen.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    return choices, choices // chosen.shape[1], experts, places, ends


def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for choice in range(places.shape[1]):
        term = rows.index_select(0, places[:, choice]).float()
        total += term if weights is None else term * weights[:, choice, None]
    return total
