"""A layer's gated experts with their adapters, as one differentiable op.

    gather+quantize -> gate/up -> SwiGLU+quantize -> down -> weighted sum

The backward needs only the input, the gates and the adapters' thin products. A router's weight has
the gradient `<d_out, y>`, which equals `<d_out @ down, activated>`, so `y` is not kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import grouped, stages
from .checks import FLOATS, FP8, check_modes, check_stack, check_tensor
from .fused_reference import Activation
from .gemm import RANK_MULTIPLE
from .projection import Stored
from .quantize import Operand, Quantization
from .registry import library, op
from .routing import Routing


class Settings(NamedTuple):
    """All that the op takes besides tensors."""

    gate_up_block: Sequence[int]
    down_block: Sequence[int]
    activation: Sequence[float]  # an `Activation`
    activations: str
    backward: str
    activation_bound: float | None


class _Projection(NamedTuple):
    """A stack, and its adapters `a [E, R, K]` and `b [E, N, R]`, where R may be 0."""

    stack: Stored
    a: Tensor
    b: Tensor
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
        return Quantization(rows, scale.expand(-1, -1, min(bn, rows)).flatten(1)[:, :rows])

    def forward(self, x: Operand, ends: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the adapter's `low`."""
        low = self._to_ranks(x.value, self.a.mT, ends)
        return self._multiply(x, ends, low, self.b, backward=False), low

    def backward(self, dy: Operand, ends: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the input and of `low`."""
        d_low = self._to_ranks(dy.value, self.b, ends)
        return self._multiply(dy, ends, d_low, self.a.mT, backward=True), d_low

    @property
    def has_adapter(self) -> bool:
        return self.a.shape[1] > 0

    def _to_ranks(self, x: Tensor, factors: Tensor, ends: Tensor) -> Tensor:
        return grouped.to_ranks(x, factors, ends) if self.has_adapter else x.new_empty(len(x), 0)

    def _multiply(
        self, x: Operand, ends: Tensor, low: Tensor, up: Tensor, *, backward: bool
    ) -> Tensor:
        adapter = (low, up) if self.has_adapter else None
        return grouped.multiply(*x.for_gemm(), self.stack, ends, adapter, backward, x.value.dtype)


def _projections(
    stored: Sequence[Tensor], adapters: Sequence[Tensor], settings: Settings
) -> tuple[_Projection, _Projection]:
    gate_up = Stored(stored[0], stored[1], settings.gate_up_block)
    down = Stored(stored[2], stored[3], settings.down_block)
    return (
        _Projection(gate_up, adapters[0], adapters[1], settings),
        _Projection(down, adapters[2], adapters[3], settings),
    )


def _check(x: Tensor, chosen: Tensor, weights: Tensor, *projections: _Projection) -> None:
    gate_up, down = projections
    check_modes(gate_up.settings.activations, gate_up.settings.backward)
    for stack, a, b, _ in projections:
        check_stack(*stack)
        count, n, k = stack.qdata.shape
        check_tensor("an expert adapter's a", a, (x.dtype,), (count, None, k), x.device)
        check_tensor("an expert adapter's b", b, (x.dtype,), (count, n, a.shape[1]), x.device)
        if a.shape[1] % RANK_MULTIPLE:
            raise ValueError(f"an expert adapter's rank must be padded to {RANK_MULTIPLE}")
    count, hidden, width = down.stack.qdata.shape
    check_tensor("gate_up_proj", gate_up.stack.qdata, (FP8,), (count, 2 * width, hidden))
    check_tensor("hidden_states", x, FLOATS, (None, hidden), down.stack.qdata.device)
    check_tensor("top_k_index", chosen, (torch.int64, torch.int32), (x.shape[0], None), x.device)
    check_tensor("top_k_weights", weights, FLOATS, chosen.shape, x.device)


def _forward_fake(
    x: Tensor, chosen: Tensor, weights: Tensor, stored: Any, adapters: Any, *settings: Any
) -> list[Tensor]:
    gate_up, down = _projections(stored, adapters, Settings(*settings))
    _check(x, chosen, weights, gate_up, down)
    widths = gate_up.b.shape[1], gate_up.a.shape[1], down.a.shape[1]
    return [x.new_empty(x.shape), *(x.new_empty(chosen.numel(), width) for width in widths)]


@op(fake=_forward_fake)
def _experts_forward(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    stored: Sequence[Tensor],
    adapters: Sequence[Tensor],
    gate_up_block: Sequence[int],
    down_block: Sequence[int],
    activation: Sequence[float],
    activations: str,
    backward: str,
    activation_bound: float | None,
) -> list[Tensor]:
    """The output, and what the backward needs: the gates, and each projection's `low`."""
    modes = activations, backward, activation_bound
    settings = Settings(gate_up_block, down_block, activation, *modes)
    gate_up, down = _projections(stored, adapters, settings)
    _check(x, chosen, weights, gate_up, down)
    routing = Routing.of(chosen, len(gate_up.a))
    with torch.autocast(x.device.type, enabled=False):
        gates, low = gate_up.forward(routing.gather(x, gate_up.input_quantization), routing.ends)
        activated = stages.swiglu(gates, down.input_quantization, Activation(*activation))
        rows, down_low = down.forward(activated, routing.ends)
        return [routing.combine(rows, weights), gates, low, down_low]


def _backward_fake(d_out: Tensor, saved: Any, stored: Any, adapters: Any, *_: Any) -> list[Tensor]:
    x, _, weights = saved[:3]
    return [like.new_empty(like.shape) for like in (x, weights, *adapters)]


@op(fake=_backward_fake)
def _experts_backward(
    d_out: Tensor,
    saved: Sequence[Tensor],
    stored: Sequence[Tensor],
    adapters: Sequence[Tensor],
    gate_up_block: Sequence[int],
    down_block: Sequence[int],
    activation: Sequence[float],
    activations: str,
    backward: str,
    activation_bound: float | None,
) -> list[Tensor]:
    """The gradients of the input, the router's weights and the adapters."""
    modes = activations, backward, activation_bound
    settings = Settings(gate_up_block, down_block, activation, *modes)
    gate_up, down = _projections(stored, adapters, settings)
    x, chosen, weights, gates, low, down_low = saved
    routing, gate = Routing.of(chosen, len(gate_up.a)), Activation(*activation)
    ends, row_weights = routing.ends, weights.flatten()[routing.choices, None]
    d_adapters = [adapter.new_empty(adapter.shape) for adapter in adapters]

    def adapter_gradients(first: int, x: Tensor, low: Tensor, dy: Tensor, d_low: Tensor) -> None:
        d_adapters[first].copy_(grouped.over_tokens(x, d_low, ends).mT)
        d_adapters[first + 1].copy_(grouped.over_tokens(dy, low, ends))

    with torch.autocast(x.device.type, enabled=False):
        # The router's weights come in after the GEMM, on matrices that are narrower than `dy`.
        dy = routing.gather(d_out, down.gradient_quantization)
        d_activated, d_low = down.backward(dy, ends)
        activated = stages.swiglu(gates, Quantization(), gate).value
        d_weights = (d_activated * activated).sum(1, dtype=torch.float32)[routing.places]
        if down.has_adapter:
            down_low = (down_low * row_weights).to(x.dtype)
            adapter_gradients(2, activated, down_low, dy.value, d_low.mul_(row_weights))
        del dy, activated

        d_gates = stages.swiglu_backward(d_activated.mul_(row_weights), gates, Quantization(), gate)
        d_gates = routing.quantize(d_gates.value, gate_up.gradient_quantization)
        d_rows, d_low = gate_up.backward(d_gates, ends)
        dx = routing.combine(d_rows)
        del d_activated, d_rows
        if gate_up.has_adapter:
            adapter_gradients(0, routing.gather(x, Quantization()).value, low, d_gates.value, d_low)
    return [dx, d_weights.to(weights.dtype), *d_adapters]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, chosen, weights, stored, adapters, *ctx.settings = inputs
    ctx.save_for_backward(x, chosen, weights, *output[1:], *stored, *adapters)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    tensors = ctx.saved_tensors  # a checkpoint lets them be read only once
    dx, d_weights, *d_adapters = torch.ops.fp8lora._experts_backward(
        gradients[0].contiguous(), tensors[:6], tensors[6:10], tensors[10:], *ctx.settings
    )
    return dx, None, d_weights, [None] * 4, d_adapters, *[None] * len(ctx.settings)


torch.library.register_autograd(
    "fp8lora::_experts_forward", _backward, setup_context=_save, lib=library
)


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    stored: Sequence[Tensor],
    adapters: Sequence[Tensor],
    settings: Settings,
) -> Tensor:
    """Each token of `x [tokens, hidden]` through its `chosen` experts, summed by `weights`.

    Args:
        stored: gate/up's `qdata` and `scale`, and then down's.
        adapters: gate/up's `a` and `b`, and then down's.
    """
    if x.shape[0] == 0:
        return x.clone()
    return torch.ops.fp8lora._experts_forward(x, chosen, weights, stored, adapters, *settings)[0]
