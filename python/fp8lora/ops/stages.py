"""Elementwise stages of a decoder layer, each one pass over its activations.

Their arguments are already checked, by `fused`, which makes public ops of them, or by a plan. They
have no autograd: `runtime` pairs them up.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import fused_reference as reference
from .backend import is_portable, packed, use_kernel
from .checks import FP8
from .general import write
from .quantize import Operand, Quantization

KERNEL_HEAD_DIMS = (16, 32, 64, 128, 256)


def _use_kernel(result: Tensor, quantization: Quantization, tuned: bool = True) -> bool:
    tuned = tuned and result.dtype == torch.bfloat16 and quantization.has_kernel(result.shape[-1])
    return use_kernel(result.device, tuned, "a fused op of this dtype, width or group")


def _optional(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else packed(tensor)


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, quantization: Quantization
) -> tuple[Tensor, Operand]:
    """`x + residual`, and its norm."""
    total = x if residual is None else x.new_empty(*x.shape)
    y = quantization.allocate(x.new_empty(*x.shape))
    if _use_kernel(x, quantization):
        inputs = packed(x), _optional(residual), packed(weight), eps
        outputs = None if residual is None else total, y.value, *quantization.launch_arguments(y)
        torch.ops._fp8lora.rms_norm.default(*inputs, *outputs)
    else:
        if residual is not None:
            torch.add(x, residual, out=total)
        write(y.value, reference.rms_norm, total, weight, eps)
        quantization.fill(y)
    return total, y


def _residual_gradient(
    dy: Tensor, x: Tensor, d_total: Tensor, weight: Tensor, eps: float
) -> Tensor:
    return reference.rms_norm_backward(dy, x, weight, eps) + d_total


def rms_norm_backward(
    dy: Tensor, x: Tensor, d_total: Tensor, weight: Tensor, eps: float, quantization: Quantization
) -> Operand:
    dx = quantization.allocate(x.new_empty(*x.shape))
    if _use_kernel(x, quantization):
        inputs = packed(dy), packed(x), packed(d_total), packed(weight), eps
        outputs = dx.value, *quantization.launch_arguments(dx)
        torch.ops._fp8lora.rms_norm_backward.default(*inputs, *outputs)
    else:
        write(dx.value, _residual_gradient, dy, x, d_total, weight, eps)
        quantization.fill(dx)
    return dx


def swiglu(gate_up: Tensor, quantization: Quantization) -> Operand:
    tokens, width = gate_up.shape
    y = quantization.allocate(gate_up.new_empty(tokens, width // 2))
    if _use_kernel(y.value, quantization):
        outputs = y.value, *quantization.launch_arguments(y)
        torch.ops._fp8lora.swiglu.default(packed(gate_up), *outputs)
    else:
        write(y.value, reference.swiglu, gate_up)
        quantization.fill(y)
    return y


def swiglu_backward(
    dy: Tensor, gate_up: Tensor, quantization: Quantization, *, in_place: bool = False
) -> Operand:
    """In place, the gradient overwrites `gate_up`, and its FP8 copy `dy`. Both must be contiguous.

    They are the largest tensors of a step.
    """
    if in_place and not is_portable():  # a compiled pass cannot write over its input
        dx = quantization.allocate(gate_up, dy.view(FP8) if dy.itemsize == 2 else None)
    else:
        dx = quantization.allocate(gate_up.new_empty(*gate_up.shape))
    if _use_kernel(gate_up, quantization, dy.shape[1] % 8 == 0):
        outputs = dx.value, *quantization.launch_arguments(dx)
        torch.ops._fp8lora.swiglu_backward.default(packed(dy), packed(gate_up), *outputs)
    else:
        write(dx.value, reference.swiglu_backward, dy, gate_up)
        quantization.fill(dx)
    return dx


class Rotary(NamedTuple):
    """What turns `qkv [batch, length, heads, dim]` into queries and keys."""

    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    eps: float

    def launch_arguments(self) -> tuple:
        weights = _optional(self.q_weight), _optional(self.k_weight)
        return *weights, packed(self.cos), packed(self.sin), self.eps


def allocate_heads(qkv: Tensor, q_heads: int) -> tuple[Tensor, Tensor]:
    batch, length, heads, dim = qkv.shape
    k_heads = (heads - q_heads) // 2
    return qkv.new_empty(batch, length, q_heads, dim), qkv.new_empty(batch, length, k_heads, dim)


def norm_rotary(qkv: Tensor, rotary: Rotary, q_heads: int) -> tuple[Tensor, Tensor]:
    q, k = allocate_heads(qkv, q_heads)
    if _use_kernel(qkv, Quantization(), qkv.shape[3] in KERNEL_HEAD_DIMS):
        torch.ops._fp8lora.norm_rotary.default(packed(qkv), *rotary.launch_arguments(), q, k)
    else:
        q_weight, k_weight, cos, sin, eps = rotary
        raw_q, raw_k, _ = qkv.split([q_heads, k.shape[2], k.shape[2]], dim=2)
        write(q, reference.norm_rotary, raw_q, q_weight, cos, sin, eps)
        write(k, reference.norm_rotary, raw_k, k_weight, cos, sin, eps)
    return q, k


def norm_rotary_to_cache(
    qkv: Tensor, rotary: Rotary, q_heads: int, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """Returns the queries. `keys` and `values` are `[pages, page_size, heads, dim]`, and take each
    token's at its slot, counted through the pages. A negative slot marks padding."""
    if _use_kernel(qkv, Quantization(), qkv.shape[3] in KERNEL_HEAD_DIMS):
        q = qkv.new_empty(*qkv.shape[:2], q_heads, qkv.shape[3])
        inputs = packed(qkv), *rotary.launch_arguments()
        torch.ops._fp8lora.norm_rotary_to_cache.default(*inputs, q, keys, values, slots)
        return q
    q, k = norm_rotary(qkv, rotary, q_heads)
    is_real, page_size = slots >= 0, keys.shape[1]
    places = slots[is_real] // page_size, slots[is_real] % page_size
    keys[places] = k.flatten(0, 1)[is_real]
    values[places] = qkv[:, :, -k.shape[2] :].flatten(0, 1)[is_real]
    return q


def _aligned_heads(grad: Tensor) -> Tensor:
    """Attention returns gradients in any order of batch, length and heads; the kernel follows."""
    batch, token, head, inner = grad.stride()
    usable = inner == 1 and grad.data_ptr() % 16 == 0 and (batch | token | head) % 8 == 0
    return grad if usable else grad.clone(memory_format=torch.contiguous_format)


def _qkv_gradient(dq: Tensor, dk: Tensor, dv: Tensor, qkv: Tensor, *rotary: Any) -> Tensor:
    q_weight, k_weight, *others = rotary
    raw_q, raw_k, _ = qkv.split([dq.shape[2], dk.shape[2], dv.shape[2]], dim=2)
    dq = reference.norm_rotary_backward(dq, raw_q, q_weight, *others)
    dk = reference.norm_rotary_backward(dk, raw_k, k_weight, *others)
    return torch.cat([dq, dk, dv.float()], dim=2).flatten(2).flatten(0, 1)


def norm_rotary_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, qkv: Tensor, rotary: Rotary, quantization: Quantization
) -> Operand:
    batch, length, heads, dim = qkv.shape
    dx = quantization.allocate(qkv.new_empty(batch * length, heads * dim))
    if _use_kernel(dx.value, quantization, dim in KERNEL_HEAD_DIMS):
        inputs = *map(_aligned_heads, (dq, dk, dv)), packed(qkv), *rotary.launch_arguments()
        outputs = dx.value, *quantization.launch_arguments(dx)
        torch.ops._fp8lora.norm_rotary_backward.default(*inputs, *outputs)
    else:
        write(dx.value, _qkv_gradient, dq, dk, dv, qkv, *rotary)
        quantization.fill(dx)
    return dx
