"""The differentiable linear op: quantizer, adapter and GEMM together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8lora.ops.backend import autocast
from fp8lora.ops.checks import FLOATS, check_modes, check_pair, check_tensor, check_weight
from fp8lora.ops.projection import Adapter, Projection, Stored
from fp8lora.ops.registry import composite_op, library, op


def _adapter(lora_a: Tensor | None, lora_b: Tensor | None) -> Adapter | None:
    return None if lora_a is None or lora_b is None else Adapter(lora_a, lora_b)


@op
def _linear_forward(
    x: Tensor,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    lora_input: Tensor | None,
    activations: str,
    backward: str,
    activation_bound: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and `x @ lora_a.T`, which the backward needs."""
    check_modes(activations, backward)
    check_weight(qdata, scale, block_size)
    (n, k), device = qdata.shape, qdata.device
    check_tensor("x", x, FLOATS, (None, k), device)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (n,), device)
    check_pair("lora_a", lora_a, "lora_b", lora_b)
    if lora_a is not None and lora_b is not None:
        check_tensor("lora_a", lora_a, (x.dtype,), (None, k), device)
        check_tensor("lora_b", lora_b, (x.dtype,), (n, lora_a.shape[0]), device)
    if lora_input is not None:
        check_tensor("lora_input", lora_input, (x.dtype,), x.shape, device)
    if x.is_meta:
        rank = 0 if lora_a is None else lora_a.shape[0]
        return x.new_empty(x.shape[0], n), x.new_empty(x.shape[0], rank)
    weight = Stored(qdata, scale, block_size)
    projection = Projection([weight], bias, activations, backward, activation_bound)
    adapter = _adapter(lora_a, lora_b) if lora_a is None or lora_a.shape[0] else None
    operand = projection.input_quantization.check(x.shape[1], x.device).apply(x)
    with torch.autocast(x.device.type, enabled=False):
        low = adapter.down(lora_input) if adapter and lora_input is not None else None
        y, low = projection.forward(operand, adapter, low)
    return y, x.new_empty((x.shape[0], 0)) if low is None else low


@op
def _linear_backward(
    dy: Tensor,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    backward: str,
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    d_low: Tensor | None = None,
) -> Tensor:
    """The gradient of `x`."""
    check_tensor("dy", dy, FLOATS, (None, qdata.shape[0]), qdata.device)
    if dy.is_meta:
        return dy.new_empty(dy.shape[0], qdata.shape[1])
    projection = Projection([Stored(qdata, scale, block_size)], backward=backward)
    operand = projection.gradient_quantization.apply(dy)
    return projection.backward(operand, _adapter(lora_a, lora_b), d_low)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, qdata, scale, ctx.block_size, bias, lora_a, lora_b, lora_input, _, ctx.mode, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.shares_input = lora_input is None
    source = None  # a frozen layer keeps no activations
    if lora_a is not None and lora_a.requires_grad:
        source = x if lora_input is None else lora_input
    ctx.save_for_backward(qdata, scale, lora_a, lora_b, source, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    qdata, scale, lora_a, lora_b, source, low = ctx.saved_tensors
    needs_x, _, _, _, needs_bias, _, needs_b, needs_source, *_ = ctx.needs_input_grad
    dy = dy.contiguous()
    d_low = d_a = d_b = d_source = dx = None
    if adapter := _adapter(lora_a, lora_b):
        with torch.autocast(dy.device.type, enabled=False):
            d_low, d_a, d_b = adapter.gradients(dy, source, low if needs_b else None)
            d_source = d_low @ lora_a if needs_source else None
    d_bias = dy.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if needs_bias else None
    if needs_x:
        through_adapter = (lora_a, lora_b, d_low) if ctx.shares_input else ()
        dx = torch.ops.fp8lora._linear_backward(
            dy, qdata, scale, ctx.block_size, ctx.mode, *through_adapter
        )
    return dx, None, None, None, d_bias, d_a, d_b, d_source, None, None, None


torch.library.register_autograd(
    "fp8lora::_linear_forward", _backward, setup_context=_save, lib=library
)


@composite_op
def linear(
    x: Tensor,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None = None,
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    activations: str = "fp8",
    backward: str = "exact",
    activation_bound: float | None = None,
    lora_input: Tensor | None = None,
) -> Tensor:
    """`x [..., K] @ W.T + bias + (x @ lora_a.T) @ lora_b.T`, in `x`'s dtype.

    `lora_input` replaces `x` in the adapter's term, as dropout needs. Autocast casts `x` and the
    adapter, as it does for `F.linear`.
    """
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0) if tensor.dim() == 1 else tensor.flatten(0, -2)

    x, lora_input = autocast(x), None if lora_input is None else rows(lora_input)
    adapter = (None if part is None else autocast(part) for part in (lora_a, lora_b, lora_input))
    y, _ = torch.ops.fp8lora._linear_forward(
        rows(x), qdata, scale, block_size, bias, *adapter, activations, backward, activation_bound
    )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])
