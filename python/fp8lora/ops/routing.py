"""From tokens to rows that are sorted by expert, and back. Nothing here waits for the device.

A `Quantization` of rows has a `column_scale` for each expert, `[experts, width]`.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from . import fused_reference, reference
from .backend import cast, has_kernels, packed
from .fused_reference import Activation
from .general import write
from .quantize import Operand, Quantization
from .stages import use_row_kernel


class ThroughGates(NamedTuple):
    """The backward of `weight * swiglu(gates)`, row by row."""

    d_gates: Operand
    d_weights: Tensor  # [tokens, choices], in fp32
    weighted: Tensor  # its forward again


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
        run = _launch_sort if chosen.numel() and has_kernels(chosen.device) else _sort
        return cls(*run(cast(chosen, torch.int64), count))

    def by_row(self, weights: Tensor) -> Tensor:
        """From `[tokens, choices]` to `[rows, 1]`."""
        return weights.flatten()[self.choices, None]

    def gather(self, x: Tensor, quantization: Quantization) -> Rows:
        """Each row's token of `x [tokens, width]`."""
        run = _launch_gather if use_row_kernel(x, quantization) else _gather
        return Rows(*run(self, x, quantization), x, self.tokens)

    def combine(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each token's rows, times its `weights [tokens, choices]`, summed in fp32."""
        run = _launch_combine if use_row_kernel(rows, Quantization()) else _combine
        return run(self, rows, weights)

    def swiglu_backward(
        self, dy: Tensor, gates: Tensor, weights: Tensor, how: Quantization, activation: Activation
    ) -> ThroughGates:
        has_kernel = use_row_kernel(gates, how, dy.shape[1] % 8 == 0)
        run = _launch_swiglu_backward if has_kernel else _swiglu_backward
        return run(self, dy, gates, weights, how, activation)


def _sort(chosen: Tensor, count: int) -> tuple[Tensor, ...]:
    experts, choices = chosen.flatten().sort(stable=True)
    rows = torch.arange(len(choices), device=chosen.device)
    places = torch.empty_like(rows).scatter_(0, choices, rows).view(chosen.shape)
    numbers = torch.arange(count, device=chosen.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    return choices, choices // chosen.shape[1], experts, places, ends


def _launch_sort(chosen: Tensor, count: int) -> tuple[Tensor, ...]:
    by_row = (chosen.new_empty(chosen.numel()) for _ in range(3))
    outputs = *by_row, chosen.new_empty(chosen.shape), chosen.new_empty(count, dtype=torch.int32)
    torch.ops._fp8lora.sort_choices.default(packed(chosen), *outputs)
    return outputs


def _quantize(routing: Routing, rows: Tensor, quantization: Quantization) -> Operand:
    group, scales, bound = quantization
    if scales is None:
        return quantization.apply(rows)
    own = scales[routing.experts]
    return Operand(rows, *reference.quantize_activations(rows, group, own, bound))


def _gather(routing: Routing, x: Tensor, how: Quantization) -> tuple[Tensor, Tensor | None]:
    return _quantize(routing, x.index_select(0, routing.tokens), how).for_gemm()


def _launch_gather(routing: Routing, x: Tensor, how: Quantization) -> tuple[Tensor, Tensor | None]:
    shape = len(routing.tokens), x.shape[1]
    y = None if how.group else x.new_empty(shape)
    rows = how.allocate(x[:1].expand(shape) if y is None else y)  # FP8 rows need no bf16 ones
    outputs = y, *how.launch_arguments(rows)
    torch.ops._fp8lora.gather.default(packed(x), routing.tokens, routing.experts, *outputs)
    return rows.for_gemm()


def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for choice in range(places.shape[1]):
        term = rows.index_select(0, places[:, choice]).float()
        total += term if weights is None else term * weights[:, choice, None]
    return total


def _combine(routing: Routing, rows: Tensor, weights: Tensor | None) -> Tensor:
    out = rows.new_empty(len(routing.places), rows.shape[1])
    write(out, _weighted_sum, rows, routing.places, weights)
    return out


def _launch_combine(routing: Routing, rows: Tensor, weights: Tensor | None) -> Tensor:
    out = rows.new_empty(len(routing.places), rows.shape[1])
    weights = None if weights is None else packed(weights.float())
    torch.ops._fp8lora.combine.default(packed(rows), routing.places, weights, out)
    return out


def _swiglu_backward(
    routing: Routing,
    dy: Tensor,
    gates: Tensor,
    weights: Tensor,
    quantization: Quantization,
    activation: Activation,
) -> ThroughGates:
    y, own = fused_reference.swiglu(gates, activation), routing.by_row(weights).float()
    d_gates = gates.new_empty(gates.shape)
    write(d_gates, fused_reference.swiglu_backward, dy * own, gates, activation)
    d_weights = (dy * y).sum(1)[routing.places]
    return ThroughGates(
        _quantize(routing, d_gates, quantization), d_weights, (y * own).to(gates.dtype)
    )


def _launch_swiglu_backward(
    routing: Routing,
    dy: Tensor,
    gates: Tensor,
    weights: Tensor,
    quantization: Quantization,
    activation: Activation,
) -> ThroughGates:
    weights = packed(weights.float())
    d_gates = quantization.allocate(gates.new_empty(gates.shape))
    d_weights, weighted = weights.new_empty(weights.shape), dy.new_empty(dy.shape)
    inputs = packed(dy), packed(gates), *activation, routing.choices, routing.experts, weights
    outputs = d_weights, weighted, d_gates.value, *quantization.launch_arguments(d_gates)
    torch.ops._fp8lora.routed_swiglu_backward.default(*inputs, *outputs)
    return ThroughGates(d_gates, d_weights, weighted)
