"""The one autograd function, which runs sublayers in a row and can recompute them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.runtime.sublayer import Branch, BranchGradient, Sublayer, Tape


class Stretch(NamedTuple):
    """Sublayers that follow one another, and their adapters."""

    sublayers: Sequence[Sublayer]
    adapters: PackedAdapters


def walk(sublayers: Sequence[Sublayer], value: Any, tape: Tape) -> Any:
    for sublayer in sublayers:
        value = sublayer.forward(value, tape)
    return value


def walk_back(sublayers: Sequence[Sublayer], gradient: Any, tape: Tape) -> Any:
    for i in reversed(range(len(sublayers))):
        wanted = sublayers[i - 1].gradient_quantization if i else Quantization()
        gradient = sublayers[i].backward(gradient, tape, wanted)
    return gradient


@dataclass
class Run:
    """One call. With `recomputes`, it keeps its inputs and replays the forward in the backward.

    Only a run that ends in a `Branch` can recompute, or have an `Aside`. That branch's stream must
    be the run's own tensor, and no input: the update may be added to it in place.
    """

    sublayers: Sequence[Sublayer]
    adapters: PackedAdapters
    recomputes: bool = False
    keeps_costly: bool = False
    unfinished: Branch | None = None
    has_saved_stream: bool = False
    receiver: Callable[[Tensor], None] | None = None  # of its aside

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...] | Tensor:
        """Differentiable in `inputs` and the adapters. A final `Branch` is returned as its sum."""
        try:
            parameters = self.adapters.parameters
            outputs = _Function.apply(self, torch.is_grad_enabled(), *parameters, *inputs)
        finally:  # torch ends a recomputation by raising, and the graph holds this run
            branch, self.unfinished = self.unfinished, None
        if branch is None:
            return outputs
        if self.receiver:
            self.receiver(outputs[1])
        # torch's checkpointing stops recomputing once the last tensor is saved, which has happened
        # by now: this GEMM runs once, not twice. Its backward is already that of `outputs`.
        with torch.no_grad():
            if not self.has_saved_stream:
                branch.finish(onto=branch.stream.detach())
                return outputs[0]
            update = branch.finish()
        return outputs[0] + update


class _Function(torch.autograd.Function):
    """Every tensor is saved through autograd, where checkpointing and offloading can reach it."""

    @staticmethod
    def forward(ctx: Any, run: Run, is_grad_enabled: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[len(run.adapters.parameters) :]
        has_backward = is_grad_enabled and any(ctx.needs_input_grad)
        ctx.run, ctx.input_count, ctx.seeds = run, len(inputs), run.adapters.draw_seeds()
        adapters = run.adapters.pack(inputs[0].dtype, ctx.seeds)
        tape = Tape(
            adapters, saves=has_backward and not run.recomputes, keeps_costly=run.keeps_costly
        )
        value = walk(run.sublayers, inputs, tape)
        if tape.saves:
            _save(ctx, tape.records, run.adapters.matrices_of(adapters))
        elif has_backward:
            _save(ctx, tape.kept, inputs)
        ctx.ends_in_branch = isinstance(value, Branch)
        if not ctx.ends_in_branch:
            return value
        run.unfinished, run.has_saved_stream = value, tape.saves
        if tape.aside is None:
            return (value.stream,)
        run.receiver = tape.aside.receiver
        return value.stream, tape.aside.value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        run: Run = ctx.run
        tape = _replay(ctx, run) if run.recomputes else _rewind(ctx, run)
        tape.needs_input_gradient = any(ctx.needs_input_grad[-ctx.input_count :])
        gradient: Any = gradients
        if ctx.ends_in_branch:
            tape.aside_gradient = gradients[1] if run.receiver else None
            wanted = run.sublayers[-1].gradient_quantization
            gradient = BranchGradient.of_sum(wanted.apply(gradients[0].contiguous()))
        d_inputs = walk_back(run.sublayers, gradient, tape)
        return None, None, *run.adapters.unpack(tape.gradients), *d_inputs


def _save(ctx: Any, records: Sequence[tuple[Any, ...]], others: Sequence[Tensor]) -> None:
    ctx.kinds = [type(record) for record in records]
    ctx.save_for_backward(*chain(*records), *others)


def _restore(ctx: Any) -> tuple[list[Any], tuple[Tensor, ...]]:
    """What `_save` was given. From here on the caller alone holds it."""
    saved = iter(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return [kind(*islice(saved, len(kind._fields))) for kind in ctx.kinds], tuple(saved)


def _rewind(ctx: Any, run: Run) -> Tape:
    """The tape as the forward left it."""
    records, matrices = _restore(ctx)
    tape = Tape(run.adapters.of(matrices, ctx.seeds), saves=True)
    tape.records = records
    return tape


def _replay(ctx: Any, run: Run) -> Tape:
    kept, inputs = _restore(ctx)
    tape = Tape(
        run.adapters.pack(inputs[0].dtype, ctx.seeds), saves=True, keeps_costly=run.keeps_costly
    )
    tape.is_replay, tape.kept = True, kept
    walk(run.sublayers, inputs, tape)
    return tape
