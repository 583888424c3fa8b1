"""Who is running a plan. Both walk the same sublayers, and differ in where a mixer finds the past.

The trainer's past is the earlier rows of the same pass, and the sampler's is in pages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fp8lora.interop.checkpointing import KEEPS_COSTLY, Checkpoint
from fp8lora.runtime.run import Run, Stretch, walk
from fp8lora.runtime.sublayer import Tape

Options = dict[str, Any]  # the stock layer's keywords


class TrainerContext(NamedTuple):
    """One call that transformers makes to a layer. A packed row's segments are in `options`."""

    batch: int  # rows of equal length, which the stream holds one after another
    options: Options
    checkpoint: Checkpoint | None = None
    layer_input: Tensor | None = None

    def run(self, stretch: Stretch, *inputs: Any) -> Any:
        """Under autograd. A final `Branch` is returned as its sum."""
        recomputes = self.checkpoint is not None
        keeps_costly = recomputes and self.options.get(KEEPS_COSTLY, False)
        return Run(*stretch, recomputes, keeps_costly)(*inputs)

    def checkpointed(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """`function(context, *inputs)`, for work that is more than one run."""

        def call(*inputs: Any) -> Tensor:
            return function(TrainerContext(self.batch, dict(self.options)), *inputs)

        return self.checkpoint(call, *inputs) if self.checkpoint else call(*inputs)


class SamplerContext(NamedTuple):
    """One layer in one of the sampler's steps."""

    tape: Tape  # saves nothing, and holds the published adapters
    tables: tuple[Tensor | None, ...] = ()  # the tokens' cosines, sines and query scales
    past: Any = None  # of the kind that the layer's mixer names
    layer_input: Tensor | None = None
    angles: Any = None  # [2, positions, dim]: the cosines and sines of every position

    def run(self, stretch: Stretch, *inputs: Any) -> Any:
        """A final `Branch` stays open, so that the next norm adds it in the same pass."""
        return walk(stretch.sublayers, inputs, self.tape)

    def checkpointed(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return function(self, *inputs)


Context = TrainerContext | SamplerContext
