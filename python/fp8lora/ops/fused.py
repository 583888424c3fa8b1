"""Elementwise stages of a decoder layer, each one pass over its activations.

A stage that feeds a GEMM also returns its result's FP8 copy and scales, as its trailing
`Quantization` arguments ask. These ops have no autograd: `runtime` pairs them up.
"""

import torch
from torch import Tensor

from . import fused_reference as reference
from .backend import packed, use_kernel
from .checks import FLOATS, FP8, check_tensor
from .quantize import Quantization
from .registry import op

Quantized = tuple[Tensor, Tensor, Tensor]  # a result, its FP8 copy, and that copy's scales
KERNEL_HEAD_DIMS = (16, 32, 64, 128, 256)


def _allocate(like: Tensor, tokens: int, width: int, *quantization: object) -> Quantized:
    q, scale = Quantization(*quantization).allocate(like, tokens, width)  # type: ignore[arg-type]
    return like.new_empty((tokens, width)), q, scale


def _use_kernel(result: Tensor, quantization: Quantization, tuned: bool = True) -> bool:
    tuned = tuned and result.dtype == torch.bfloat16 and quantization.has_kernel(result.shape[1])
    return use_kernel(result.device, tuned, "a fused op of this dtype, width or group")


def _fill(outputs: Quantized, result: Tensor, quantization: Quantization) -> None:
    quantization.fill(outputs[0].copy_(result), *outputs[1:])


def _optional(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else packed(tensor)


def _check_like(x: Tensor, **others: Tensor | None) -> None:
    check_tensor("x", x, FLOATS, (None, None))
    for name, other in others.items():
        if other is not None:
            shape = x.shape[1:] if name == "weight" else x.shape
            check_tensor(name, other, (x.dtype,), shape, x.device)


def _rms_norm_outputs(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *quantization: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_like(x, residual=residual, weight=weight)
    total = x.new_empty(0 if residual is None else x.shape)
    return total, *_allocate(x, *x.shape, *quantization)


@op(fake=_rms_norm_outputs)
def rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    group: int = 0,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`x + residual` (empty with no residual), then the RMSNorm of that sum."""
    quantization = Quantization(group, column_scale, amax_bound)
    total, y, q, scale = _rms_norm_outputs(x, residual, weight, eps, *quantization)
    if _use_kernel(y, quantization):
        inputs = (packed(x), _optional(residual), packed(weight), eps)
        torch.ops._fp8lora.rms_norm(*inputs, total, y, *quantization.launch_arguments(q, scale))
    else:
        source = x if residual is None else torch.add(x, residual, out=total)
        _fill((y, q, scale), reference.rms_norm(source, weight, eps), quantization)
    return total, y, q, scale


def _rms_norm_backward_outputs(
    dy: Tensor, x: Tensor, d_total: Tensor, weight: Tensor, eps: float, *quantization: object
) -> Quantized:
    _check_like(x, dy=dy, d_total=d_total, weight=weight)
    return _allocate(x, *x.shape, *quantization)


@op(fake=_rms_norm_backward_outputs)
def rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    d_total: Tensor,
    weight: Tensor,
    eps: float,
    group: int = 0,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of the norm's input `x`, plus `d_total` from the residual stream."""
    quantization = Quantization(group, column_scale, amax_bound)
    dx, q, scale = outputs = _rms_norm_backward_outputs(dy, x, d_total, weight, eps, *quantization)
    if _use_kernel(dx, quantization):
        inputs = (packed(dy), packed(x), packed(d_total), packed(weight), eps)
        torch.ops._fp8lora.rms_norm_backward(*inputs, dx, *quantization.launch_arguments(q, scale))
    else:
        _fill(outputs, reference.rms_norm_backward(dy, x, weight, eps) + d_total, quantization)
    return outputs


def _swiglu_outputs(gate_up: Tensor, *quantization: object) -> Quantized:
    check_tensor("gate_up", gate_up, FLOATS, (None, None))
    if gate_up.shape[1] % 2:
        raise ValueError(f"gate_up must have an even width, got {gate_up.shape[1]}")
    return _allocate(gate_up, gate_up.shape[0], gate_up.shape[1] // 2, *quantization)


@op(fake=_swiglu_outputs)
def swiglu(
    gate_up: Tensor,
    group: int = 0,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`silu(gate) * up`, from `[M, 2 I]` with the gate's columns first."""
    quantization = Quantization(group, column_scale, amax_bound)
    y, q, scale = outputs = _swiglu_outputs(gate_up, *quantization)
    if _use_kernel(y, quantization):
        torch.ops._fp8lora.swiglu(packed(gate_up), y, *quantization.launch_arguments(q, scale))
    else:
        _fill(outputs, reference.swiglu(gate_up), quantization)
    return outputs


def _swiglu_backward_outputs(dy: Tensor, gate_up: Tensor, *quantization: object) -> Quantized:
    check_tensor("dy", dy, FLOATS, (None, None))
    check_tensor("gate_up", gate_up, (dy.dtype,), (dy.shape[0], 2 * dy.shape[1]), dy.device)
    return _allocate(dy, *gate_up.shape, *quantization)


@op(fake=_swiglu_backward_outputs)
def swiglu_backward(
    dy: Tensor,
    gate_up: Tensor,
    group: int = 0,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    quantization = Quantization(group, column_scale, amax_bound)
    outputs = _swiglu_backward_outputs(dy, gate_up, *quantization)
    return _swiglu_backward_into(outputs, dy, gate_up, quantization)


def swiglu_backward_in_place(dy: Tensor, gate_up: Tensor, quantization: Quantization) -> Quantized:
    """The gradient takes the place of `gate_up`, and its FP8 copy that of `dy`.

    They are the largest tensors of a step. Both arguments must be contiguous.
    """
    q = dy.view(FP8) if quantization.group and dy.itemsize == 2 else None
    outputs = gate_up, *quantization.allocate(dy, gate_up.shape[0], gate_up.shape[1], q)
    return _swiglu_backward_into(outputs, dy, gate_up, quantization)


def _swiglu_backward_into(
    outputs: Quantized, dy: Tensor, gate_up: Tensor, quantization: Quantization
) -> Quantized:
    dx, q, scale = outputs
    if _use_kernel(dx, quantization, dy.shape[1] % 8 == 0):
        inputs = (packed(dy), packed(gate_up))
        torch.ops._fp8lora.swiglu_backward(*inputs, dx, *quantization.launch_arguments(q, scale))
    else:
        _fill(outputs, reference.swiglu_backward(dy, gate_up), quantization)
    return outputs


def _check_rotary(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
) -> int:
    """Returns the number of key heads."""
    check_tensor("qkv", qkv, FLOATS, (None, None, None, None))
    batch, length, heads, dim = qkv.shape
    if not 0 < q_heads < heads or (heads - q_heads) % 2:
        raise ValueError(f"q_heads is {q_heads}, which leaves no equal K and V among {heads} heads")
    for name, table in (("cos", cos), ("sin", sin)):
        shape = (1 if cos.shape[:1] == (1,) else batch, length, dim)
        check_tensor(name, table, (qkv.dtype,), shape, qkv.device)
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            check_tensor(name, weight, (qkv.dtype,), (dim,), qkv.device)
    return (heads - q_heads) // 2


def _norm_rotary_outputs(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    k_heads = _check_rotary(qkv, q_weight, k_weight, cos, sin, q_heads)
    batch, length, _, dim = qkv.shape
    q, k = (qkv.new_empty((batch, length, heads, dim)) for heads in (q_heads, k_heads))
    return q, k


@op(fake=_norm_rotary_outputs)
def norm_rotary(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Queries and keys from `qkv [batch, length, heads, dim]`: RMSNorm by head, then rotary."""
    q, k = _norm_rotary_outputs(qkv, q_weight, k_weight, cos, sin, q_heads, eps)
    if _use_kernel(q.flatten(0, 2), Quantization(), qkv.shape[3] in KERNEL_HEAD_DIMS):
        tables = (_optional(q_weight), _optional(k_weight), packed(cos), packed(sin))
        torch.ops._fp8lora.norm_rotary(packed(qkv), *tables, eps, q, k)
    else:
        raw_q, raw_k, _ = qkv.split([q_heads, k.shape[2], k.shape[2]], dim=2)
        q.copy_(reference.norm_rotary(raw_q, q_weight, cos, sin, eps))
        k.copy_(reference.norm_rotary(raw_k, k_weight, cos, sin, eps))
    return q, k


def _norm_rotary_backward_outputs(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    *quantization: object,
) -> Quantized:
    check_tensor("dq", dq, FLOATS, (None, None, None, None))
    k_heads = _check_rotary(qkv, q_weight, k_weight, cos, sin, dq.shape[2])
    batch, length, heads, dim = qkv.shape
    for name, grad, count in (("dq", dq, dq.shape[2]), ("dk", dk, k_heads), ("dv", dv, k_heads)):
        check_tensor(name, grad, (qkv.dtype,), (batch, length, count, dim), qkv.device)
    return _allocate(qkv, batch * length, heads * dim, *quantization)


def _aligned_heads(grad: Tensor) -> Tensor:
    """Attention returns gradients in any order of batch, length and heads; the kernel follows."""
    *outer, inner = grad.stride()
    usable = inner == 1 and grad.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in outer)
    return grad if usable else grad.clone(memory_format=torch.contiguous_format)


@op(fake=_norm_rotary_backward_outputs)
def norm_rotary_backward(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    group: int = 0,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `qkv`, as `[batch * length, heads * dim]`."""
    quantization = Quantization(group, column_scale, amax_bound)
    dx, q, scale = outputs = _norm_rotary_backward_outputs(
        dq, dk, dv, qkv, q_weight, k_weight, cos, sin, eps, *quantization
    )
    if _use_kernel(dx, quantization, qkv.shape[3] in KERNEL_HEAD_DIMS):
        tables = (_optional(q_weight), _optional(k_weight), packed(cos), packed(sin))
        inputs = (*map(_aligned_heads, (dq, dk, dv)), packed(qkv), *tables, eps)
        torch.ops._fp8lora.norm_rotary_backward(
            *inputs, dx, *quantization.launch_arguments(q, scale)
        )
    else:
        raw_q, raw_k, _ = qkv.split([dq.shape[2], dk.shape[2], dv.shape[2]], dim=2)
        dq = reference.norm_rotary_backward(dq, raw_q, q_weight, cos, sin, eps)
        dk = reference.norm_rotary_backward(dk, raw_k, k_weight, cos, sin, eps)
        _fill(outputs, torch.cat([dq, dk, dv.float()], dim=2).view(dx.shape), quantization)
    return outputs


def _logprobs_outputs(
    logits: Tensor, targets: Tensor, temperature: float, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    check_tensor("logits", logits, FLOATS, (None, None))
    check_tensor("targets", targets, (torch.int64,), logits.shape[:1], logits.device)
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    gradient = logits.new_empty(logits.shape if with_gradient else 0)
    return logits.new_empty(logits.shape[:1], dtype=torch.float32), gradient


@op(fake=_logprobs_outputs)
def logprobs(
    logits: Tensor, targets: Tensor, temperature: float, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Each target's fp32 log-prob, and its gradient with respect to its own row of logits."""
    chosen, gradient = _logprobs_outputs(logits, targets, temperature, with_gradient)
    tuned = logits.dtype == torch.bfloat16 and logits.shape[1] % 8 == 0
    if use_kernel(logits.device, tuned, "a vocabulary of this dtype or size"):
        torch.ops._fp8lora.logprobs(packed(logits), packed(targets), temperature, chosen, gradient)
    else:
        chosen.copy_(reference.chosen_logprobs(logits, targets, temperature))
        if with_gradient:
            gradient.copy_(reference.logprobs_gradient(logits, targets, temperature))
    return chosen, gradient
