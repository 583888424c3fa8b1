"""What autograd does at a public op. Left alone, `torch.compile` would make its gradient zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8lora.ops.elementwise import fused_reference as reference
from fp8lora.ops.registry import library, op, public_kernels

Results = Sequence[Tensor | None]


@op
def _require_zero(gradient: Tensor, name: str) -> Tensor:
    """An op, since the compiler traces a backward for every result, used or not."""
    if not gradient.is_meta and gradient.numel() and gradient.float().any():
        raise NotImplementedError(
            f"a gradient has reached a result of torch.ops.fp8lora.{name} that has none. Use "
            "torch.ops.fp8lora.linear for an FP8 product, or detach the op's inputs"
        )
    return gradient.new_zeros((), dtype=torch.float32)


def _rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *_: Any) -> Results:
    total = x if residual is None else x + residual
    return None if residual is None else total, reference.rms_norm(total, weight, eps)


def _swiglu(gate_up: Tensor, *_: Any) -> Results:
    return [reference.swiglu(gate_up)]


def _norm_rotary(qkv: Tensor, *arguments: Any) -> Results:
    q_weight, k_weight, cos, sin, q_heads, eps = arguments
    q, k = qkv[:, :, :q_heads], qkv[:, :, q_heads : (qkv.shape[2] + q_heads) // 2]
    return [reference.norm_rotary(x, w, cos, sin, eps) for x, w in ((q, q_weight), (k, k_weight))]


def _logprobs(
    logits: Tensor, targets: Tensor, temperature: float, with_gradient: bool, cap: float = 0.0
) -> Results:
    logs = (reference.capped(logits, cap) / temperature).log_softmax(-1)
    entropy = -(logs.exp() * logs.nan_to_num(neginf=0.0)).sum(-1)
    return logs.gather(1, targets[:, None])[:, 0], None, entropy


def _register(name: str, definition: Callable[..., Results]) -> None:
    """The op's gradient is that of `definition`, which gives its results in plain PyTorch.

    A gradient for a result that it leaves out, or gives as None, is an error.
    """

    def save(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = [o if x is None else x for x, o in zip(ctx.saved_tensors, ctx.others, strict=True)]
        trained = {i: inputs[i] for i, is_needed in enumerate(ctx.needs_input_grad) if is_needed}
        given = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}

        def results(changed: dict[int, Tensor]) -> dict[int, Tensor]:
            found = definition(*(changed.get(i, x) for i, x in enumerate(inputs)))
            return {i: y for i, y in enumerate(found) if i in given and y is not None}

        found = {i: torch.zeros_like(x) for i, x in trained.items()}
        if defined := results({}):
            pull_back = torch.func.vjp(results, trained)[1]
            (found,) = pull_back({i: given[i].to(y.dtype) for i, y in defined.items()})
        for place in sorted(given.keys() - defined.keys()):
            zero = torch.ops.fp8lora._require_zero(given[place], name)
            found = {i: (d.float() + zero).to(d.dtype) for i, d in found.items()}
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))

    torch.library.register_autograd(f"fp8lora::{name}", backward, setup_context=save, lib=library)


def register_gradients() -> None:
    """Call it once every op is defined."""
    definitions: dict[str, Any] = {
        "rms_norm": _rms_norm,
        "swiglu": _swiglu,
        "norm_rotary": _norm_rotary,
        "logprobs": _logprobs,
        "logprobs_and_entropy": _logprobs,
    }
    for name in public_kernels:
        _register(name, definitions.get(name, lambda *arguments: ()))
