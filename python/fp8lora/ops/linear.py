"""The differentiable linear op: quantizer, adapter and GEMM together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import gemm
from .backend import aligned
from .checks import FLOATS, check_modes, check_pair, check_tensor, check_weight
from .quantize import Quantization, quantize_activations
from .registry import library, op
from .tiles import DECODE_TOKENS


def autocast(x: Tensor) -> Tensor:
    """`x` in the dtype that autocast would give a matmul, which it does not do for our ops."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def backward_quantization(scale: Tensor, block_size: Sequence[int], rows: int) -> Quantization:
    """How `gemm_backward` wants an FP8 gradient, for a weight with `rows` rows.

    It gets one scale a token. Row scales lie along the reduction, so they are folded in first.
    """
    if scale.shape[1] > 1:
        return Quantization(group=rows)
    row_scales = scale.expand(-1, min(block_size[0], rows)).flatten()[:rows]
    return Quantization(group=rows, column_scale=row_scales)


def input_gradient(
    dy: Tensor,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    mode: str,
    low: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    """`gemm_backward` in `dy`'s dtype, with `dy` quantized first if `mode` is "fp8"."""
    operand = (dy, None)
    if mode == "fp8":
        quantization = backward_quantization(scale, block_size, qdata.shape[0])
        operand = torch.ops.fp8lora.quantize_activations(dy, *quantization)
    return torch.ops.fp8lora.gemm_backward(*operand, qdata, scale, block_size, low, up, dy.dtype)


def _check_linear(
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
) -> None:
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


def _linear_forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    _check_linear(*arguments[:-1])
    x, qdata, _, _, _, lora_a, *_ = arguments
    rank = 0 if lora_a is None else lora_a.shape[0]
    return x.new_empty((x.shape[0], qdata.shape[0])), x.new_empty((x.shape[0], rank))


@op(fake=_linear_forward_fake)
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
    adapter = (lora_a, lora_b, lora_input)
    _check_linear(x, qdata, scale, block_size, bias, *adapter, activations, backward)
    operand, x_scale = x, None
    if activations == "fp8":
        operand, x_scale = quantize_activations(x, block_size[1], None, activation_bound)
    operands = (operand, x_scale, qdata, scale, block_size, bias)

    tokens, rank = x.shape[0], 0 if lora_a is None else lora_a.shape[0]
    low = x.new_empty((tokens, rank))
    if lora_a is None or rank == 0:
        return gemm.multiply(*operands).to(x.dtype), low
    source = x if lora_input is None else lora_input
    overlaps = (
        tokens <= DECODE_TOKENS and x.dtype == torch.bfloat16 and rank % gemm.RANK_MULTIPLE == 0
    )
    if overlaps and gemm.has_kernel(qdata, block_size, x_scale is not None, backward=False):
        factors = (aligned(source), aligned(lora_a))
        return gemm.launch(*operands, low, lora_b, low_factors=factors), low
    torch.mm(source, lora_a.t(), out=low)
    return gemm.multiply(*operands, low, lora_b).to(x.dtype), low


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
    needs_x, _, _, _, needs_bias, needs_a, needs_b, needs_source, *_ = ctx.needs_input_grad
    dy = dy.contiguous()
    with torch.autocast(dy.device.type, enabled=False):
        d_low = None if lora_b is None else dy @ lora_b
        d_a = torch.mm(d_low.t(), source) if needs_a and d_low is not None else None
        d_b = dy.t() @ low if needs_b else None
        d_source = d_low @ lora_a if needs_source else None
    d_bias = dy.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if needs_bias else None
    dx = None
    if needs_x:
        adapter = (d_low, lora_a.t()) if d_low is not None and ctx.shares_input else (None, None)
        dx = input_gradient(dy, qdata, scale, ctx.block_size, ctx.mode, *adapter)
    return dx, None, None, None, d_bias, d_a, d_b, d_source, None, None, None


torch.library.register_autograd(
    "fp8lora::_linear_forward", _backward, setup_context=_save, lib=library
)


@op(fake=None)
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

    `lora_input` replaces `x` in the adapter's term, as dropout needs.
    """
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0) if tensor.dim() == 1 else tensor.flatten(0, -2)

    adapter = (lora_a, lora_b, None if lora_input is None else rows(lora_input))
    y, _ = torch.ops.fp8lora._linear_forward(
        rows(x), qdata, scale, block_size, bias, *adapter, activations, backward, activation_bound
    )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])
