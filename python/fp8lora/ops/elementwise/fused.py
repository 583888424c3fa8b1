"""The public ops of a decoder layer's elementwise stages, and of the loss.

A stage that feeds a GEMM also returns its result's FP8 copy and scales, as its trailing
`Quantization` arguments ask. `ops/gradients.py` has their autograd.
"""

import torch
from torch import Tensor

from fp8lora.ops.backend import aligned, empty_aligned, packed, use_kernel
from fp8lora.ops.checks import FLOATS, check_tensor
from fp8lora.ops.elementwise import fused_reference as reference
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.ops.general import write
from fp8lora.ops.registry import op


def _check_like(x: Tensor, **others: Tensor | None) -> None:
    check_tensor("x", x, FLOATS, (None, None))
    for name, other in others.items():
        if other is not None:
            shape = x.shape[1:] if name == "weight" else x.shape
            check_tensor(name, other, (x.dtype,), shape, x.device)


@op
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
    _check_like(x, residual=residual, weight=weight)
    quantization = Quantization(group, column_scale, amax_bound).check(x.shape[1], x.device)
    total, y = stages.rms_norm(x, residual, weight, eps, quantization)
    return x.new_empty(0) if residual is None else total, *y.as_results()


@op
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
    _check_like(x, dy=dy, d_total=d_total, weight=weight)
    quantization = Quantization(group, column_scale, amax_bound).check(x.shape[1], x.device)
    return stages.rms_norm_backward(dy, x, d_total, weight, eps, quantization).as_results()


@op
def swiglu(
    gate_up: Tensor,
    group: int = 0,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`silu(gate) * up`, from `[M, 2 I]` with the gate's columns first."""
    check_tensor("gate_up", gate_up, FLOATS, (None, None))
    if (width := gate_up.shape[1]) % 2:
        raise ValueError(f"gate_up must have an even width, got {width}")
    quantization = Quantization(group, column_scale, amax_bound).check(width // 2, gate_up.device)
    return stages.swiglu(gate_up, quantization).as_results()


@op
def swiglu_backward(
    dy: Tensor,
    gate_up: Tensor,
    group: int = 0,
    column_scale: Tensor | None = None,
    amax_bound: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("dy", dy, FLOATS, (None, None))
    check_tensor("gate_up", gate_up, (dy.dtype,), (dy.shape[0], 2 * dy.shape[1]), dy.device)
    quantization = Quantization(group, column_scale, amax_bound).check(gate_up.shape[1], dy.device)
    return stages.swiglu_backward(dy, gate_up, quantization).as_results()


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


@op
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
    _check_rotary(qkv, q_weight, k_weight, cos, sin, q_heads)
    return Rotary(q_heads, cos, sin, q_weight, k_weight, eps).forward(qkv)


@op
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
    check_tensor("dq", dq, FLOATS, (None, None, None, None))
    k_heads = _check_rotary(qkv, q_weight, k_weight, cos, sin, dq.shape[2])
    batch, length, heads, dim = qkv.shape
    for name, grad, count in (("dq", dq, dq.shape[2]), ("dk", dk, k_heads), ("dv", dv, k_heads)):
        check_tensor(name, grad, (qkv.dtype,), (batch, length, count, dim), qkv.device)
    quantization = Quantization(group, column_scale, amax_bound).check(heads * dim, qkv.device)
    rotary = Rotary(dq.shape[2], cos, sin, q_weight, k_weight, eps)
    return rotary.backward((dq, dk, dv), qkv, quantization).as_results()


@op
def logprobs(
    logits: Tensor, targets: Tensor, temperature: float, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Each target's fp32 log-prob, and its gradient with respect to its own row of logits."""
    chosen, gradient, _ = logprobs_and_entropy(logits, targets, temperature, with_gradient)
    return chosen, gradient.contiguous()


@op
def logprobs_and_entropy(
    logits: Tensor, targets: Tensor, temperature: float, with_gradient: bool, cap: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `logprobs`, and each row's fp32 entropy in nats, from the same pass.

    With a `cap`, each logit first becomes `cap * tanh(logit / cap)`. The gradient's rows are
    padded to multiples of 16 bytes, and logits that are laid out so are read in place.
    """
    check_tensor("logits", logits, FLOATS, (None, None))
    check_tensor("targets", targets, (torch.int64,), logits.shape[:1], logits.device)
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    if not cap >= 0:
        raise ValueError(f"cap must be positive, or 0 for none, got {cap}")
    chosen = logits.new_empty(logits.shape[:1], dtype=torch.float32)
    entropy = torch.empty_like(chosen)
    gradient = empty_aligned(logits, *logits.shape) if with_gradient else logits.new_empty(0)
    if use_kernel(logits.device, logits.dtype == torch.bfloat16, "a log-prob in this dtype"):
        outputs = chosen, entropy, gradient if with_gradient else None
        torch.ops._fp8lora.logprobs.default(
            aligned(logits), packed(targets), temperature, cap, *outputs
        )
    else:
        write(chosen, reference.chosen_logprobs, logits, targets, temperature, cap)
        write(entropy, reference.entropy, logits, temperature, cap)
        if with_gradient:
            write(gradient, reference.logprobs_gradient, logits, targets, temperature, cap)
    return chosen, gradient, entropy
