"""Stops a language model's own forward short of its logits, so that they can be taken in chunks.

The head returns `LazyLogits`. They note what the model does next if that is elementwise, such as
scaling or a soft cap, and anything else computes them. So no model needs to be known beforehand.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_map_only

from fp8lora.interop.modules import next_call_replaced
from fp8lora.runtime.scoring.head import (
    is_plain_frozen,
    logits_of,
    recomputed_logprobs,
    token_logprobs,
)

CHUNK_TOKENS = 256
_ABOUT_SHAPE = (Tensor.size, Tensor.dim)


@dataclass(frozen=True)
class Head:
    """A module, and the elementwise steps that follow it."""

    module: nn.Module
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    # The steps amount to `cap * tanh(x / cap) / divisor`, or with no cap to `x / divisor`.
    divisor: float | None = 1.0  # None if they do more
    cap: float = 0.0

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._finish(self.module(hidden))

    @torch.no_grad()
    def as_sampled(self, hidden: Tensor) -> Tensor:
        """The logits that `logprobs` and the exact sampler read, for `hidden [tokens, width]`."""
        if not is_plain_frozen(self.module):
            return self(hidden)
        weight: Any = self.module.weight
        return self.in_fp32(logits_of(hidden.to(weight.dtype), weight))

    def in_fp32(self, logits: Tensor) -> Tensor:
        """The steps on the module's `logits`, rounded no more than `logprobs` rounds them."""
        return self._finish(logits if self.divisor is None else logits.float()).float()

    def _finish(self, logits: Tensor) -> Tensor:
        for step in self.steps:
            logits = step(logits)
        return logits

    def then(self, step: Callable[[Tensor], Tensor], divisor: float | None) -> Self:
        combined = self.divisor and divisor and self.divisor * divisor
        return replace(self, steps=(*self.steps, step), divisor=combined)

    def then_tanh(self, step: Callable[[Tensor], Tensor]) -> Self:
        return replace(self.then(step, None if self.cap else 1.0), cap=self.divisor or 0.0)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """As `token_logprobs`."""
        if self.divisor is None:
            return recomputed_logprobs(hidden, self, targets, temperature, CHUNK_TOKENS)
        return token_logprobs(hidden, self.module, targets, temperature * self.divisor, self.cap)


class LazyLogits(Tensor):
    """Has the logits' shape, and becomes them, gradient and all, when an operator needs values."""

    hidden: Tensor
    head: Head
    compute: Any
    takes_steps: bool

    def __new__(cls, hidden: Tensor, head: Head, dtype: torch.dtype) -> Self:
        weight: Any = head.module.weight
        shape = (*hidden.shape[:-1], weight.shape[0])
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)
        self.hidden, self.head, self.takes_steps = hidden, head, True

        def compute() -> Tensor:
            with torch.set_grad_enabled(with_gradient):
                return head(hidden)

        with_gradient = torch.is_grad_enabled()
        self.compute = functools.cache(compute)
        trained = [weight for weight in head.module.parameters() if weight.requires_grad]
        return _Attach.apply([self], hidden, *trained)  # In a list, it does not count as an input.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        descriptor = getattr(getattr(func, "__self__", None), "__name__", None)
        with torch._C.DisableTorchFunctionSubclass():
            if descriptor in ("shape", "dtype", "device", "ndim") or func in _ABOUT_SHAPE:
                return func(*args, **(kwargs or {}))
        if not kwargs and is_pending(lazy := args[0]):
            if func is Tensor.float:  # accelerate upcasts every output of a mixed-precision model
                upcast = cls(lazy.hidden, lazy.head.then(func, 1.0), torch.float32)
                upcast.takes_steps = lazy.takes_steps
                return upcast
            if lazy.takes_steps and (head := _followed(lazy.head, func, args[1:])):
                return cls(lazy.hidden, head, lazy.dtype)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Attach(torch.autograd.Function):
    """Puts lazy logits in the graph. Someone's own autograd function takes them as they are."""

    @staticmethod
    def forward(ctx: Any, logits: list[LazyLogits], hidden: Tensor, *trained: Tensor) -> Tensor:
        ctx.head, ctx.hidden, ctx.trained = logits[0].head, hidden.detach(), trained
        return logits[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            logits = ctx.head(ctx.hidden.requires_grad_())
        return None, *torch.autograd.grad(logits, (ctx.hidden, *ctx.trained), d_logits)


def is_pending(logits: Any) -> bool:
    """Whether `logits.head` still defines them. Once computed, they may be changed in place."""
    return isinstance(logits, LazyLogits) and not logits.compute.cache_info().currsize


def _followed(head: Head, func: Any, operands: tuple[Any, ...]) -> Head | None:
    """`head` and then `func`, if that is a step which models are known to take."""
    if not all(isinstance(number, int | float) and number > 0 for number in operands):
        return None
    match getattr(func, "__name__", None), operands:
        case "div", (number,):
            divisor = number
        case "mul", (number,):
            divisor = 1 / number
        case "contiguous", ():
            divisor = 1.0
        case "tanh", ():
            return head.then_tanh(func)
        case _:
            return None
    return head.then(lambda logits: func(logits, *operands), divisor)


def lazy_head(model: Any) -> AbstractContextManager[None]:
    """The context for one call to a transformers model."""
    module = model.get_output_embeddings()
    if not hasattr(module, "weight"):
        return nullcontext()
    return next_call_replaced(module, lambda hidden: LazyLogits(hidden, Head(module), hidden.dtype))
