"""A decoder layer's norms and its MLP's activation, each one pass over the activations.

Their arguments are already checked, by `fused`, which makes public ops of them, or by a plan. They
have no autograd: `runtime` pairs them up.
"""

import torch
from torch import Tensor

from fp8lora.ops.backend import is_portable, packed, use_kernel
from fp8lora.ops.checks import FP8
from fp8lora.ops.elementwise import fused_reference as reference
from fp8lora.ops.elementwise.fused_reference import SILU, Activation
from fp8lora.ops.gemm.quantize import Operand, Quantization


def use_row_kernel(result: Tensor, quantization: Quantization, tuned: bool = True) -> bool:
    tuned = tuned and result.dtype == torch.bfloat16 and quantization.has_kernel(result.shape[-1])
    return use_kernel(result.device, tuned, "a fused op of this dtype, width or group")


def packed_if_any(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else packed(tensor)


def rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    quantization: Quantization,
    offset: float = 0.0,
) -> tuple[Tensor, Operand]:
    """`x + residual`, and its norm. `offset` is added to the weight."""
    total = x if residual is None else x.new_empty(*x.shape)
    y = quantization.allocate(x.new_empty(*x.shape))
    if use_row_kernel(x, quantization):
        inputs = packed(x), packed_if_any(residual), packed(weight), eps, offset
        outputs = None if residual is None else total, y.value, *quantization.launch_arguments(y)
        torch.ops._fp8lora.rms_norm.default(*inputs, *outputs)
    else:
        if residual is not None:
            torch.add(x, residual, out=total)
        quantization.write(y, reference.rms_norm, total, weight, eps, offset)
    return total, y


def _residual_gradient(
    dy: Tensor, x: Tensor, d_total: Tensor | None, weight: Tensor, eps: float, offset: float
) -> Tensor:
    dx = reference.rms_norm_backward(dy, x, weight, eps, offset)
    return dx if d_total is None else dx + d_total


def rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    d_total: Tensor | None,
    weight: Tensor,
    eps: float,
    quantization: Quantization,
    offset: float = 0.0,
) -> Operand:
    dx = quantization.allocate(x.new_empty(*x.shape))
    if use_row_kernel(x, quantization):
        inputs = packed(dy), packed(x), packed_if_any(d_total), packed(weight), eps, offset
        outputs = dx.value, *quantization.launch_arguments(dx)
        torch.ops._fp8lora.rms_norm_backward.default(*inputs, *outputs)
    else:
        quantization.write(dx, _residual_gradient, dy, x, d_total, weight, eps, offset)
    return dx


def swiglu(gate_up: Tensor, quantization: Quantization, activation: Activation = SILU) -> Operand:
    tokens, width = gate_up.shape
    y = quantization.allocate(gate_up.new_empty(tokens, width // 2))
    if use_row_kernel(y.value, quantization):
        outputs = y.value, *quantization.launch_arguments(y)
        torch.ops._fp8lora.swiglu.default(packed(gate_up), *activation, *outputs)
    else:
        quantization.write(y, reference.swiglu, gate_up, activation)
    return y


def swiglu_backward(
    dy: Tensor,
    gate_up: Tensor,
    quantization: Quantization,
    activation: Activation = SILU,
    *,
    in_place: bool = False,
) -> Operand:
    """In place, the gradient overwrites `gate_up`, and its FP8 copy `dy`. Both must be contiguous.

    They are the largest tensors of a step.
    """
    if in_place and not is_portable(dy.device):  # a compiled pass cannot write over its input
        dx = quantization.allocate(gate_up, dy.view(FP8) if dy.itemsize == 2 else None)
    else:
        dx = quantization.allocate(gate_up.new_empty(*gate_up.shape))
    if use_row_kernel(gate_up, quantization, dy.shape[1] % 8 == 0):
        outputs = dx.value, *quantization.launch_arguments(dx)
        torch.ops._fp8lora.swiglu_backward.default(
            packed(dy), packed(gate_up), *activation, *outputs
        )
    else:
        quantization.write(dx, reference.swiglu_backward, dy, gate_up, activation)
    return dx
