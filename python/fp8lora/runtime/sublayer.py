"""What a sublayer is, and the one autograd function that runs several in a row.

A sublayer pairs a forward with its backward by hand, so that each elementwise stage can write the
FP8 copy that the next GEMM reads. It calls the ops' implementations directly: with the dispatcher's
cost on each of a layer's dozens of calls, the host would fall behind the GPU.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops.projection import Adapter, AdapterGradients, Operand
from ..ops.quantize import Quantization

Record = TypeVar("Record", bound=tuple)


class Tape:
    """The state of one call. Adapters and their gradients are listed by `Linear.index`."""

    def __init__(self, adapters: list[Adapter | None], needs_input_gradient: bool = True) -> None:
        self.adapters, self.needs_input_gradient = adapters, needs_input_gradient
        self.gradients: list[AdapterGradients | None] = [None] * len(adapters)
        self.records: list[Any] = []
        self.unfinished: Branch | None = None

    def save(self, record: tuple[Tensor | None, ...]) -> None:
        """Keeps a named tuple of tensors for the backward."""
        self.records.append(record)

    def take(self, kind: type[Record]) -> Record:
        """The last record that is left. Its tensors are freed when the caller drops it."""
        record = self.records.pop()
        assert isinstance(record, kind)
        return record


class Branch:
    """The residual stream, and an update to it whose last GEMM has yet to run.

    Its gradient is one `Operand`, that of their sum.
    """

    def __init__(self, stream: Tensor, update: Callable[[], Tensor]) -> None:
        self.stream, self._update = stream, [update]

    def finish(self) -> Tensor:
        """Returns the update, and lets go of its operands."""
        return self._update.pop()()


class Sublayer(Protocol):
    """The first of a run takes a tuple of tensors. Each later one takes the last one's `Branch`."""

    @property
    def indices(self) -> Sequence[int]:
        """Those of its linear layers."""

    @property
    def gradient_quantization(self) -> Quantization:
        """How it wants the gradient of its `Branch`."""

    def forward(self, inputs: Any, tape: Tape) -> Any:
        """A `Branch`, or a tuple of tensors."""

    def backward(self, gradient: Any, tape: Tape, quantization: Quantization) -> Any:
        """The gradient of its inputs. If they are a `Branch`, with the FP8 copy that is asked."""


def run(
    sublayers: Sequence[Sublayer], inputs: Sequence[Tensor], adapters: list[Adapter | None]
) -> tuple[Tensor, ...]:
    """Differentiable in `inputs` and the adapters. A final `Branch` is returned as its sum."""
    own = {index for sublayer in sublayers for index in sublayer.indices}
    tape = Tape([adapter if i in own else None for i, adapter in enumerate(adapters)])
    matrices = [matrix for adapter in tape.adapters if adapter for matrix in (adapter.a, adapter.b)]
    outputs = _Run.apply(sublayers, tape, *inputs, *matrices)
    if tape.unfinished is None:
        return outputs
    # Gradient checkpointing stops recomputing once the last tensor is saved, which has happened by
    # now: this GEMM runs once, not twice. Its backward is already that of `outputs`.
    with torch.no_grad():
        update = tape.unfinished.finish()
    return (outputs[0] + update,)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sublayers: Sequence[Sublayer], tape: Tape, *tensors: Tensor) -> tuple:
        input_count = len(tensors) - 2 * sum(adapter is not None for adapter in tape.adapters)
        value: Any = tensors[:input_count]
        for sublayer in sublayers:
            value = sublayer.forward(value, tape)
        # Every tensor goes through autograd, where checkpointing and offloading can reach it.
        ctx.save_for_backward(*tensors[input_count:], *(t for saved in tape.records for t in saved))
        ctx.sublayers, ctx.input_count = sublayers, input_count
        ctx.kinds = [type(record) for record in tape.records]
        ctx.dropouts = {i: adapter.dropout for i, adapter in enumerate(tape.adapters) if adapter}
        ctx.adapter_count, ctx.ends_in_branch = len(tape.adapters), isinstance(value, Branch)
        tape.records.clear()
        if not ctx.ends_in_branch:
            return value
        tape.unfinished = value
        return (value.stream,)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tape = _rewind(ctx)
        sublayers: Sequence[Sublayer] = ctx.sublayers
        gradient: Any = gradients
        if ctx.ends_in_branch:
            wanted = sublayers[-1].gradient_quantization
            gradient = Operand.quantized(gradients[0].contiguous(), wanted)
        for i in reversed(range(len(sublayers))):
            wanted = sublayers[i - 1].gradient_quantization if i else Quantization()
            gradient = sublayers[i].backward(gradient, tape, wanted)
        matrices = [matrix for found in tape.gradients if found for matrix in (found.a, found.b)]
        return None, None, *gradient, *matrices


def _rewind(ctx: Any) -> Tape:
    """The tape as the forward left it. From here on it alone holds the saved tensors."""
    saved = iter(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    tape = Tape([None] * ctx.adapter_count, any(ctx.needs_input_grad[2 : 2 + ctx.input_count]))
    for index, dropout in ctx.dropouts.items():
        tape.adapters[index] = Adapter(next(saved), next(saved), dropout)
    tape.records = [kind(*islice(saved, len(kind._fields))) for kind in ctx.kinds]
    return tape
