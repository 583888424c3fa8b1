"""Every spelling of a matrix product with an `FP8Tensor`, reduced to two operators.

`x @ w.t()` is the forward product and honours `w.activations`. `grad @ w` is the backward product
and honours `w.backward`. A weight on the left is the transpose of one of these.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import autocast
from fp8lora.tensor.core import FP8Tensor, handles, unsupported

aten = torch.ops.aten


def _forward_product(x: Tensor, weight: FP8Tensor, bias: Tensor | None = None) -> Tensor:
    """`x [..., K] @ weight [N, K].t() + bias [N]`."""
    return torch.ops.fp8lora.linear(
        x.contiguous(),
        weight.qdata.contiguous(),
        weight.scale.contiguous(),
        list(weight.block_size),
        bias=None if bias is None else bias.to(x.dtype),
        activations=weight.activations,
        backward=weight.backward,
        activation_bound=weight.activation_bound,
    )


class _BackwardProduct(torch.autograd.Function):
    """`grad [M, N] @ W [N, K]`, whose own gradient is a weight-only forward product."""

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, qdata: Tensor, scale: Tensor, block_size: list[int], mode: str
    ) -> Tensor:
        ctx.save_for_backward(qdata, scale)
        ctx.block_size = block_size
        return torch.ops.fp8lora._linear_backward(grad, qdata, scale, block_size, mode)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight = (*ctx.saved_tensors, ctx.block_size)
        outgoing = torch.ops.fp8lora.linear(incoming.contiguous(), *weight, activations="bf16")
        return outgoing, None, None, None, None


def _backward_product(grad: Tensor, weight: FP8Tensor) -> Tensor:
    """`grad [..., N] @ weight [N, K]`."""
    rows = grad.reshape(-1, grad.shape[-1]).contiguous()
    stored = (weight.qdata.contiguous(), weight.scale.contiguous(), list(weight.block_size))
    product = _BackwardProduct.apply(rows, *stored, weight.backward)
    return product.view(*grad.shape[:-1], product.shape[1])


def _is_transposed(weight: FP8Tensor) -> bool:
    return weight.qdata.stride(1) > weight.qdata.stride(0)


def _times_weight(x: Tensor, weight: FP8Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`, for a weight as stored or transposed."""
    x = autocast(x)
    if _is_transposed(weight):
        return _forward_product(x, weight.t(), bias)  # type: ignore[arg-type]
    product = _backward_product(x, weight)
    return product if bias is None else product + bias.to(x.dtype)


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul)
def _matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    if isinstance(input, FP8Tensor) and isinstance(other, FP8Tensor):
        raise unsupported("matmul", " with another FP8Tensor")
    if isinstance(other, FP8Tensor):
        product = _times_weight(input, other)
    elif other.ndim == 1:
        product = _times_weight(other, input.t())  # type: ignore[arg-type]
    else:
        product = _times_weight(other.mT, input.t()).mT.contiguous()  # type: ignore[arg-type]
    return _store(product, out)


def _store(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.resize_(result.shape).copy_(result)


@handles(torch.mm, Tensor.mm, aten.mm.default)
def _mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    if input.ndim != 2 or mat2.ndim != 2:
        raise RuntimeError(f"mm needs matrices, got {tuple(input.shape)} and {tuple(mat2.shape)}")
    return _matmul(input, mat2, out=out)


@handles(torch.addmm, Tensor.addmm, aten.addmm.default)
def _addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Any = None
) -> Tensor:
    if isinstance(input, FP8Tensor):
        raise unsupported("addmm", " as the addend")
    is_bias = mat1.ndim == 2 and input.shape == mat2.shape[1:] and beta == 1 and alpha == 1
    if is_bias and not isinstance(mat1, FP8Tensor):
        return _store(_times_weight(mat1, mat2, input), out)  # type: ignore[arg-type]
    product = _mm(mat1, mat2)
    if beta == 0:  # PyTorch ignores the addend then, even its NaNs
        return _store(product * alpha, out)
    addend = input if beta == 1 else input * beta
    return _store(torch.add(addend.to(product.dtype), product, alpha=alpha), out)


@handles(Tensor.addmm_, aten.addmm_.default)
def _addmm_(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if isinstance(input, FP8Tensor):
        raise unsupported("addmm_", " as the addend")
    return input.copy_(_addmm(input, mat1, mat2, beta=beta, alpha=alpha))


@handles(aten.add.Tensor)
def _add(left: Tensor, right: Tensor, *, alpha: Any = 1) -> Tensor:
    """`weight + update` as an ordinary tensor, from which DoRA takes its norms."""
    weight, update = (left, right) if isinstance(left, FP8Tensor) else (right, left)
    if type(update) is FP8Tensor or getattr(update, "shape", None) != weight.shape:
        raise unsupported("aten.add", " except with an ordinary tensor of its shape")
    left, right = (t.dequantize() if isinstance(t, FP8Tensor) else t for t in (left, right))
    return torch.add(left, right, alpha=alpha)


@handles(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, FP8Tensor):
        product = _matmul(input, weight.t())
        return product if bias is None else product + bias
    assert isinstance(weight, FP8Tensor)
    if _is_transposed(weight):
        return _times_weight(input, weight.t(), bias)  # type: ignore[arg-type]
    return _forward_product(autocast(input), weight, bias)
