"""From tokens to rows that are sorted by expert, and back. Nothing here waits for the device.

A `Quantization` of rows has a `column_scale` for each expert, `[experts, width]`.
"""

import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor

from . import fused_reference, reference
from .backend import matches_reference, packed
from .fused_reference import SILU, Activation
from .general import write
from .quantize import Operand, Quantization
from .stages import use_row_kernel


class ThroughGates(NamedTuple):
    """The backward of `weight * swiglu(gates)`, row by row."""

    d_gates: Operand
    d_weights: Tensor  # [tokens, choices], in fp32
    weighted: Tensor  # its forward again


class Routing(NamedTuple):
    """There is a row for each choice of each token. An expert's rows keep the tokens' order."""

    choices: Tensor  # [rows]: each one's index in the flattened choices
    experts: Tensor  # [rows]
    places: Tensor  # [tokens, choices]: each choice's row
    ends: Tensor  # [experts], int32

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> Self:
        """`chosen [tokens, choices]` holds experts' numbers, below `count`."""
        experts, choices = chosen.long().flatten().sort(stable=True)
        rows = torch.arange(len(choices), device=chosen.device)
        places = torch.empty_like(rows).scatter_(0, choices, rows).view(chosen.shape)
        numbers = torch.arange(count, device=chosen.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        return cls(choices, experts, places, ends)

    @property
    def tokens(self) -> Tensor:
        """Each row's."""
        return self.choices // self.places.shape[1]

    def by_row(self, weights: Tensor) -> Tensor:
        """From `[tokens, choices]` to `[rows, 1]`."""
        return weights.flatten()[self.choices, None]

    def gather(self, x: Tensor, quantization: Quantization) -> Operand:
        """Each row's token of `x [tokens, width]`."""
        run = _launch_gather if _use_kernel(x, quantization) else _gather
        return run(self, x, quantization)

    def combine(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each token's rows, times its `weights [tokens, choices]`, summed in fp32."""
        run = _launch_combine if _use_kernel(rows, Quantization()) else _combine
        return run(self, rows, weights)

    def swiglu_backward(
        self, dy: Tensor, gates: Tensor, weights: Tensor, how: Quantization, activation: Activation
    ) -> ThroughGates:
        has_kernel = _use_kernel(gates, how, dy.shape[1] % 8 == 0)
        run = _launch_swiglu_backward if has_kernel else _swiglu_backward
        return run(self, dy, gates, weights, how, activation)


def _quantize(routing: Routing, rows: Tensor, quantization: Quantization) -> Operand:
    group, scales, bound = quantization
    if scales is None:
        return quantization.apply(rows)
    own = scales[routing.experts]
    return Operand(rows, *reference.quantize_activations(rows, group, own, bound))


def _gather(routing: Routing, x: Tensor, quantization: Quantization) -> Operand:
    return _quantize(routing, x.index_select(0, routing.tokens), quantization)


def _launch_gather(routing: Routing, x: Tensor, quantization: Quantization) -> Operand:
    rows = quantization.allocate(x.new_empty(len(routing.choices), x.shape[1]))
    outputs = rows.value, *quantization.launch_arguments(rows)
    torch.ops._fp8lora.gather.default(packed(x), routing.tokens, routing.experts, *outputs)
    return rows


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


def _use_kernel(x: Tensor, quantization: Quantization, tuned: bool = True) -> bool:
    return use_row_kernel(x, quantization, tuned) and _kernels_are_right(x.device)


@functools.cache
@torch.no_grad()
def _kernels_are_right(device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    values = torch.rand(40, 1168, generator=generator, device=device, dtype=torch.float32)
    x, weights = (values - 0.5).bfloat16(), values[:, :3]
    routing = Routing.of((values[:, 3:6] * 5).long(), 5)
    rows = x[routing.tokens]
    pairs = [(_launch_combine(routing, rows, weights), _combine(routing, rows, weights))]
    for how in (Quantization(128), Quantization(x.shape[1], values[:5])):
        gathered = _launch_gather(routing, x, how).as_results()
        pairs += zip(gathered, _gather(routing, x, how).as_results(), strict=True)
        inputs = routing, rows[:, ::2], 4 * rows, weights, how, SILU
        found, wanted = _launch_swiglu_backward(*inputs), _swiglu_backward(*inputs)
        # A last bit of the value can move its FP8 copy by a whole step, so that is held to its own.
        _, *copy = _quantize(routing, found.d_gates.value, how).as_results()
        pairs += zip(found.d_gates.as_results(), (wanted.d_gates.value, *copy), strict=True)
        pairs += zip(found[1:], wanted[1:], strict=True)
    return matches_reference("routing", pairs)
