"""What a sublayer is.

It pairs a forward with its backward by hand, so that each elementwise stage can write the FP8 copy
that the next GEMM reads. It calls the ops' implementations directly: with the dispatcher's cost on
each of a layer's dozens of calls, the host would fall behind the GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.projection import Adapter, AdapterGradients

Record = TypeVar("Record", bound=tuple)


class Aside(NamedTuple):
    """A run's second result. It goes to `receiver` once autograd knows of it."""

    value: Tensor
    receiver: Callable[[Tensor], None]


class Tape:
    """The state of one pass over a run of sublayers. `Linear.index` is the key to its tables."""

    def __init__(
        self, adapters: list[Adapter | None], *, saves: bool, keeps_costly: bool = False
    ) -> None:
        self.adapters, self.saves = adapters, saves
        self.keeps_costly = keeps_costly  # results for a replay, even if they are large
        self.records: list[Any] = []
        self.is_replay = False  # if so, the run's final `Branch` will not be finished
        self.kept: list[Any] = []  # records, from a forward to its replay
        self.needs_input_gradient = True
        self.gradients: list[AdapterGradients | None] = [None] * len(adapters)
        self.aside: Aside | None = None
        self.aside_gradient: Tensor | None = None

    def save(self, record: tuple[Tensor | None, ...]) -> None:
        """Keeps a named tuple of tensors for the backward."""
        if self.saves:
            self.records.append(record)

    def take(self, kind: type[Record]) -> Record:
        """The last record that is left. Its tensors are freed when the caller drops it."""
        record = self.records.pop()
        assert isinstance(record, kind)
        return record

    def keep(self, *records: tuple[Tensor | None, ...]) -> None:
        """For small results that would cost a replay a pass over something large."""
        self.kept += records

    def recall(self, kind: type[Record]) -> Record:
        """In a replay, the next record that the forward kept."""
        record = self.kept.pop(0)
        assert isinstance(record, kind)
        return record


class Branch:
    """The residual stream, and an update to it whose last GEMM has yet to run."""

    def __init__(self, stream: Tensor, update: Callable[[Tensor | None], Tensor]) -> None:
        self.stream, self._update = stream, [update]

    @classmethod
    def of(cls, stream: Tensor, update: Callable[[], Tensor]) -> "Branch":
        """For an update that does not end in a GEMM."""
        return cls(stream, lambda onto: update() if onto is None else onto.add_(update()))

    def finish(self, onto: Tensor | None = None) -> Tensor:
        """Returns the update, or adds it to `onto` in place. It lets go of its operands."""
        return self._update.pop()(onto)


Stream = Tensor | Branch  # `[tokens, hidden]`, whose last update may still be open


def total(stream: Stream) -> Tensor:
    return stream.stream + stream.finish() if isinstance(stream, Branch) else stream


class BranchGradient(NamedTuple):
    update: Operand
    stream: Tensor

    @classmethod
    def of_sum(cls, gradient: Operand) -> "BranchGradient":
        return cls(gradient, gradient.value)


class Sublayer(Protocol):
    """Each takes what the one before it returns."""

    @property
    def gradient_quantization(self) -> Quantization:
        """How it wants the gradient of its last GEMM's result, or of its `Branch`'s update."""

    def forward(self, inputs: Any, tape: Tape) -> Any:
        """A `Branch`, or a tuple of tensors."""

    def backward(self, gradient: Any, tape: Tape, quantization: Quantization) -> Any:
        """The gradient of its inputs. If they are a `Branch`, with the FP8 copy that is asked."""
