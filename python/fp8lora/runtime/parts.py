"""What sublayers are made of: linear layers that share an input, and norms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.adapter.low_rank import joined, narrow_linear
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import Activation
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.projection import Projection, Stored
from fp8lora.parallel.ranks import Ranks
from fp8lora.runtime.storage import join_stored
from fp8lora.runtime.sublayer import Branch, Stream, Tape, total
from fp8lora.tensor import FP8Tensor


class _Saved(NamedTuple):
    low: Tensor | None


class Linear:
    """A projection in a plan. `index` finds its adapter on the tape."""

    def __init__(
        self, index: int, weights: Sequence[FP8Tensor], biases: Sequence[Tensor], activations: str
    ) -> None:
        self.index, self._weights, self._biases = index, weights, biases
        self._activations = activations
        projection = self._join()
        self.input_quantization = projection.input_quantization
        # Joining copies biases, and some scales. A copy would miss a later `load_state_dict`.
        scales = projection.parts[0].scale, projection.gradient_quantization.column_scale
        is_view = all(s is None or s.data_ptr() == weights[0].scale.data_ptr() for s in scales)
        self._kept = projection if is_view and not biases else None

    def _join(self) -> Projection:
        weights, first = self._weights, self._weights[0]
        joined = join_stored(weights)
        parts = [joined] if joined else [Stored(w.qdata, w.scale, w.block_size) for w in weights]
        bias = torch.cat(list(self._biases)) if self._biases else None
        return Projection(parts, bias, self._activations, first.backward, first.activation_bound)

    @property
    def projection(self) -> Projection:
        return self._kept or self._join()

    def forward(self, x: Operand, tape: Tape) -> Tensor:
        y, low = self.projection.forward(x, tape.adapters[self.index])
        tape.save(_Saved(low))
        return y

    def branch(self, stream: Tensor, x: Operand, tape: Tape) -> Branch:
        """Saves all that the backward needs, and leaves the GEMM for later."""
        projection, adapter = self.projection, tape.adapters[self.index]
        if tape.is_replay:
            saved = tape.recall(_Saved)
        else:
            tape.keep(saved := _Saved(adapter.down(x.value) if adapter else None))
        tape.save(saved)
        return Branch(stream, lambda onto: projection.forward(x, adapter, saved.low, onto)[0])

    def replay_branch(self, tape: Tape) -> None:
        """Stands for a run's final `branch`, with no need of its input."""
        tape.save(tape.recall(_Saved))

    def adapter_backward(
        self, dy: Operand, tape: Tape, x: Callable[[], Tensor], gated_by: Activation | None = None
    ) -> None:
        """Comes before `input_backward`, so that the input is freed before its gradient exists."""
        (low,) = tape.take(_Saved)
        if adapter := tape.adapters[self.index]:
            tape.gradients[self.index] = adapter.gradients(dy.value, x(), low, gated_by)

    def input_backward(self, dy: Operand, tape: Tape) -> Tensor:
        found = tape.gradients[self.index]
        return self.projection.backward(dy, tape.adapters[self.index], found.low if found else None)


@dataclass(frozen=True)
class NarrowLinear:
    """The same for frozen layers with few outputs, which are not FP8."""

    index: int
    weights: tuple[Tensor, ...]

    def forward(self, x: Tensor, tape: Tape, in_fp32: bool = False) -> tuple[Tensor, Tensor | None]:
        """The output, and any adapter's `low`. fp32 keeps a small adapter's part in their sum."""
        y = narrow_linear(x, *self.weights)
        if not (adapter := tape.adapters[self.index]):
            return y, None
        low = adapter.down(x)
        return narrow_linear(low, adapter.b, addend=y, in_fp32=in_fp32), low

    def backward(
        self, dy: Tensor, x: Tensor, low: Tensor | None, dx: Tensor | None, tape: Tape
    ) -> None:
        """Adds the input's gradient to `dx`, if it needs one."""
        dy = dy.to(x.dtype)
        if dx is not None:
            dx.addmm_(dy, joined(self.weights))
        if adapter := tape.adapters[self.index]:
            found = tape.gradients[self.index] = adapter.gradients(dy, x, low)
            if dx is not None and adapter.dropout:
                adapter.dropout.add_x_gradient(dx, found.low, adapter.a.t())
            elif dx is not None:
                dx.addmm_(found.low, adapter.a)


@dataclass(frozen=True)
class AnyLinear:
    """Either of those, for a layer that is FP8 in some checkpoints and not in others."""

    inner: Linear | NarrowLinear

    @property
    def input_quantization(self) -> Quantization:
        return self.inner.input_quantization if isinstance(self.inner, Linear) else Quantization()

    @property
    def gradient_quantization(self) -> Quantization:
        if isinstance(self.inner, Linear):
            return self.inner.projection.gradient_quantization
        return Quantization()

    def forward(self, x: Operand, tape: Tape) -> Tensor:
        if isinstance(self.inner, Linear):
            return self.inner.forward(x, tape)
        y, low = self.inner.forward(x.value, tape)
        tape.save(_Saved(low))
        return y

    def adapter_backward(self, dy: Operand, x: Tensor, tape: Tape) -> None:
        """In the place of `backward`, where the input needs no gradient."""
        if isinstance(self.inner, Linear):
            self.inner.adapter_backward(dy, tape, lambda: x)
        else:
            self.inner.backward(dy.value, x, tape.take(_Saved).low, None, tape)

    def backward(self, dy: Operand, x: Tensor, tape: Tape, onto: Tensor | None = None) -> Tensor:
        """The input's gradient, or `onto` with that added in place."""
        if isinstance(self.inner, Linear):
            self.adapter_backward(dy, x, tape)
            dx = self.inner.input_backward(dy, tape)
            return dx if onto is None else onto.add_(dx)
        dx = torch.zeros_like(x) if onto is None else onto
        self.inner.backward(dy.value, x, tape.take(_Saved).low, dx, tape)
        return dx


class Norm(NamedTuple):
    """Its output is never saved: one more pass over its input costs less than the memory."""

    weight: Tensor
    eps: float
    offset: float = 0.0
    readers: Ranks | None = None  # of its output, if each has only a part of its gradient

    @classmethod
    def of(cls, module: Any, offset: float, weight: Tensor | None = None) -> "Norm":
        """transformers has two names for the epsilon."""
        name = "variance_epsilon" if "variance_epsilon" in vars(module) else "eps"
        return cls(module.weight if weight is None else weight, getattr(module, name), offset)

    def __call__(self, rows: Tensor) -> Tensor:
        """By itself, under autograd."""
        return _NormFunction.apply(rows, self)

    def after(self, stream: Stream, quantization: Quantization) -> tuple[Tensor, Operand]:
        """The stream with any open update added, and its norm."""
        x, rest = (stream.finish(), stream.stream) if isinstance(stream, Branch) else (stream, None)
        return stages.rms_norm(x, rest, self.weight, self.eps, quantization, self.offset)

    def again(self, stream: Tensor) -> Tensor:
        return self.after(stream, Quantization())[1].value

    def backward(
        self, dy: Tensor, stream: Tensor, d_stream: Tensor | None, quantization: Quantization
    ) -> Operand:
        """The stream's whole gradient: through the norm, plus `d_stream`, which went around it."""
        inputs = self.readers.sum(dy) if self.readers else dy, stream, d_stream
        return stages.rms_norm_backward(*inputs, self.weight, self.eps, quantization, self.offset)


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x)
        return norm.again(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return ctx.norm.backward(dy, x, None, Quantization()).value, None


class NoNorm:
    """Stands for a `Norm` where a sublayer reads the stream as it is."""

    def after(self, stream: Stream, quantization: Quantization) -> tuple[Tensor, Operand]:
        stream = total(stream)
        return stream, quantization.apply(stream)

    def again(self, stream: Tensor) -> Tensor:
        return stream

    def backward(
        self, dy: Tensor, stream: Tensor, d_stream: Tensor, quantization: Quantization
    ) -> Operand:
        return quantization.apply(dy + d_stream)
