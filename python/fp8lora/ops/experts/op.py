"""`Experts` as one differentiable op, for the models and the compilers that no plan serves.

Its `stored` tensors are those of `Experts`. Its `adapters` are gate/up's `a` and `b`, and then
down's, with a rank of 0 where there is none.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8lora.ops.checks import FLOATS, FP8, check_modes, check_stack, check_tensor
from fp8lora.ops.experts.layer import Experts, Kept, Settings
from fp8lora.ops.experts.routing import Routing
from fp8lora.ops.gemm.dense import RANK_MULTIPLE
from fp8lora.ops.projection import Adapter
from fp8lora.ops.registry import library, op


def _bind(stored: Sequence[Tensor], adapters: Sequence[Tensor], *settings: Any) -> Experts:
    pairs = zip(adapters[::2], adapters[1::2], strict=True)
    own = [Adapter(a, b) if a.shape[1] else None for a, b in pairs]
    return Experts(stored, own, Settings(*settings))


def _check(x: Tensor, chosen: Tensor, weights: Tensor, layer: Experts) -> None:
    gate_up, down = layer.gate_up, layer.down
    check_modes(gate_up.settings.activations, gate_up.settings.backward)
    for stack, adapter, _ in (gate_up, down):
        check_stack(*stack)
        if adapter:
            (count, n, k), a, b = stack.qdata.shape, adapter.a, adapter.b
            check_tensor("an expert adapter's a", a, (x.dtype,), (count, None, k), x.device)
            check_tensor("an expert adapter's b", b, (x.dtype,), (count, n, a.shape[1]), x.device)
            if a.shape[1] % RANK_MULTIPLE:
                raise ValueError(f"an expert adapter's rank must be padded to {RANK_MULTIPLE}")
    count, hidden, width = down.stack.qdata.shape
    check_tensor("gate_up_proj", gate_up.stack.qdata, (FP8,), (count, 2 * width, hidden))
    check_tensor("hidden_states", x, FLOATS, (None, hidden), down.stack.qdata.device)
    check_tensor("top_k_index", chosen, (torch.int64, torch.int32), (x.shape[0], None), x.device)
    check_tensor("top_k_weights", weights, FLOATS, chosen.shape, x.device)


@op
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
    """The output, and what is `Kept`."""
    modes = activations, backward, activation_bound
    layer = _bind(stored, adapters, gate_up_block, down_block, activation, *modes)
    _check(x, chosen, weights, layer)
    if x.is_meta:
        widths = stored[0].shape[1], adapters[0].shape[1], adapters[2].shape[1]
        return [x.new_empty(x.shape), *(x.new_empty(chosen.numel(), width) for width in widths)]
    routing = Routing.of(chosen, layer.count)
    with torch.autocast(x.device.type, enabled=False):
        gates, gate_up_low = layer.gate(layer.gate_up.input_quantization.apply(x), routing)
        activated, down_low = layer.activate(gates, routing)
        out = layer.combine(activated, down_low, routing, weights)
    lows = (x.new_empty(len(gates), 0) if low is None else low for low in (gate_up_low, down_low))
    return [out, gates, *lows]


@op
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
    layer = _bind(stored, adapters, gate_up_block, down_block, activation, *modes)
    x, chosen, weights, *kept = saved
    if x.is_meta:
        return [like.new_empty(like.shape) for like in (x, weights, *adapters)]
    with torch.autocast(x.device.type, enabled=False):
        found = layer.backward(d_out, x, Routing.of(chosen, layer.count), weights, Kept(*kept))
    d_adapters = [adapter.new_empty(adapter.shape) for adapter in adapters]
    for da, db, own in zip(d_adapters[::2], d_adapters[1::2], found[2:], strict=True):
        if own and own.a is not None and own.b is not None:
            da.copy_(own.a)
            db.copy_(own.b)
    return [found.x, found.weights.to(weights.dtype), *d_adapters]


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


def matrices_for(stored: Sequence[Tensor], adapters: Any, dtype: torch.dtype) -> list[Tensor]:
    """The op's `adapters`, from an `Adapter` or None for each stack."""
    matrices: list[Tensor] = []
    for qdata, adapter in zip(stored[::2], adapters, strict=True):
        count, n, k = qdata.shape
        empty = (qdata.new_empty(shape, dtype=dtype) for shape in ((count, 0, k), (count, n, 0)))
        matrices += adapter[:2] if adapter else list(empty)
    return matrices


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    stored: Sequence[Tensor],
    adapters: Sequence[Tensor],
    settings: Settings,
) -> Tensor:
    """Each token of `x [tokens, hidden]` through its `chosen` experts, summed by `weights`."""
    if x.shape[0] == 0:
        return x.clone()
    return torch.ops.fp8lora._experts_forward(x, chosen, weights, stored, adapters, *settings)[0]
