"""A layer's gated experts with their adapters, in both directions: the one implementation.

    quantize -> spread -> gate/up -> SwiGLU+quantize -> down -> weighted sum

Plans call it directly, and `experts_op` is a shell around it. Its arguments are already checked.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.adapter.grouped_low_rank import Term, over_tokens, to_ranks
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import Activation
from fp8lora.ops.experts.routing import Routing, Rows
from fp8lora.ops.gemm import grouped
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.projection import Adapter, AdapterGradients, Stored


class Settings(NamedTuple):
    """All that there is to the experts besides tensors."""

    gate_up_block: Sequence[int]
    down_block: Sequence[int]
    activation: Sequence[float]  # an `Activation`
    activations: str
    backward: str
    activation_bound: float | None


class Kept(NamedTuple):
    """What the backward needs of the forward, row by row. A `low` is its adapter's."""

    gates: Tensor
    gate_up_low: Tensor | None
    down_low: Tensor | None


class Gradients(NamedTuple):
    x: Tensor
    weights: Tensor
    gate_up: AdapterGradients | None
    down: AdapterGradients | None


class GroupedProjection(NamedTuple):
    """A stack, and its adapter: `a [E, R, K]` and `b [E, N, R]`."""

    stack: Stored
    adapter: Adapter | None
    settings: Settings

    @property
    def input_quantization(self) -> Quantization:
        group = self.stack.block_size[1] if self.settings.activations == "fp8" else 0
        return Quantization(group, None, self.settings.activation_bound)

    @property
    def gradient_quantization(self) -> Quantization:
        """As `projection.backward_quantization`, with each expert's row scales."""
        qdata, scale, (bn, _) = self.stack
        rows = qdata.shape[1]
        if self.settings.backward != "fp8":
            return Quantization()
        if scale.shape[2] > 1:
            return Quantization(rows)
        if bn == 1:
            return Quantization(rows, scale.squeeze(2))
        return Quantization(rows, scale.expand(-1, -1, min(bn, rows)).flatten(1)[:, :rows])

    def low(self, x: Rows, ends: Tensor) -> Tensor | None:
        return to_ranks(x.source, x.tokens, self.adapter.a.mT, ends) if self.adapter else None

    def forward(self, x: Rows, low: Tensor | None, ends: Tensor) -> Tensor:
        update = (low, self.adapter.b) if self.adapter and low is not None else None
        return grouped.multiply(x.values, x.scale, self.stack, ends, update, False, x.source.dtype)

    def backward(self, dy: Rows, ends: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input and of `low`."""
        d_low = update = None
        if self.adapter:
            d_low = to_ranks(dy.source, dy.tokens, self.adapter.b, ends)
            update = d_low, self.adapter.a.mT
        dx = grouped.multiply(dy.values, dy.scale, self.stack, ends, update, True, dy.source.dtype)
        return dx, d_low


def _adapter_gradients(
    x: Tensor, tokens: Tensor | None, low: Tensor, dy: Rows, d_low: Tensor, ends: Tensor
) -> AdapterGradients:
    da, db = over_tokens(Term(x, tokens, d_low), Term(dy.source, dy.tokens, low), ends)
    return AdapterGradients(d_low, da.mT, db)


def waits_for_device(stored: Sequence[Tensor], settings: Settings, dtype: torch.dtype) -> bool:
    """Whether the forward of such `Experts` does. If so, no CUDA graph can hold it."""
    stacks, is_fp8 = _stacks(stored, settings), settings.activations == "fp8"
    is_grouped = all(grouped.has_kernel(stack, is_fp8, backward=False) for stack in stacks)
    return not is_grouped or dtype != torch.bfloat16


def _stacks(stored: Sequence[Tensor], settings: Settings) -> Iterator[Stored]:
    return map(Stored, stored[::2], stored[1::2], settings[:2])


class Experts:
    """The forward is `gate`, `activate` and `combine`, so that a recomputation can stop early.

    Args:
        stored: gate/up's `qdata` and `scale`, and then down's.
        adapters: gate/up's, and down's.
    """

    def __init__(
        self, stored: Sequence[Tensor], adapters: Sequence[Adapter | None], settings: Settings
    ) -> None:
        stacks = _stacks(stored, settings)
        self.gate_up, self.down = map(GroupedProjection, stacks, adapters, [settings] * 2)
        self.count, self._activation = stored[0].shape[0], Activation(*settings.activation)

    def gate(
        self, x: Operand, routing: Routing, low: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """From `[tokens, hidden]` to each row's gates, and gate/up's `low`, unless it is given."""
        rows = routing.spread(x)
        low = self.gate_up.low(rows, routing.ends) if low is None else low
        return self.gate_up.forward(rows, low, routing.ends), low

    def activate(self, gates: Tensor, routing: Routing) -> tuple[Rows, Tensor | None]:
        """Down's input, and its `low`."""
        activated = Rows.of(stages.swiglu(gates, self.down.input_quantization, self._activation))
        return activated, self.down.low(activated, routing.ends)

    def combine(
        self,
        activated: Rows,
        low: Tensor | None,
        routing: Routing,
        weights: Tensor,
        onto: Tensor | None = None,
    ) -> Tensor:
        return routing.combine(self.down.forward(activated, low, routing.ends), weights, onto)

    def backward(
        self, d_out: Tensor, x: Tensor, routing: Routing, weights: Tensor, kept: Kept
    ) -> Gradients:
        d_gates, d_weights, d_down = self._back_to_gates(d_out, routing, weights, kept)
        d_rows, d_low = self.gate_up.backward(d_gates, routing.ends)
        dx, d_gate_up = routing.combine(d_rows), None
        del d_rows
        if kept.gate_up_low is not None and d_low is not None:
            inputs = x, routing.tokens, kept.gate_up_low
            d_gate_up = _adapter_gradients(*inputs, d_gates, d_low, routing.ends)
        return Gradients(dx, d_weights, d_gate_up, d_down)

    def _back_to_gates(
        self, d_out: Tensor, routing: Routing, weights: Tensor, kept: Kept
    ) -> tuple[Rows, Tensor, AdapterGradients | None]:
        """`down` is linear, so the weights are taken to have multiplied its input. Their gradient
        then needs none of its outputs."""
        dy, d_down = routing.gather(d_out, self.down.gradient_quantization), None
        d_weighted, d_low = self.down.backward(dy, routing.ends)
        wanted = self.gate_up.gradient_quantization
        inputs = d_weighted, kept.gates, weights, kept.down_low
        found = routing.swiglu_backward(*inputs, wanted, self._activation)
        if (low := found.weighted_low) is not None and d_low is not None:
            d_down = _adapter_gradients(found.weighted, None, low, dy, d_low, routing.ends)
        return Rows.of(found.d_gates), found.d_weights, d_down
