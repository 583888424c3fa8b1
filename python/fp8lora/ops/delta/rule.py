"""The gated delta rule over the segments of one row, in both directions.

A segment goes on from its parent as a sampler's sequence does from its last step: from a page.
"""

import functools
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import aligned, has_kernels, is_portable, packed
from fp8lora.ops.delta.reference import CHUNK, Inputs, Past, sequence_reference
from fp8lora.ops.ordered import sum_by_owner
from fp8lora.ops.transfer import to_device

KERNEL_DIM = 128  # as `kDim` in `csrc/delta/params.h`
_SOURCE = 3  # among the fields of a `Sequence` there
_ROW_TAIL = 8  # of an `OpenRow` there, after its k and v


class Step(NamedTuple):
    """One launch's sequences: a sampler's step, or a generation of the trainer's segments."""

    table: Tensor  # [sequences, 6]: the fields of `Sequence` in `csrc/delta/params.h`
    most_rows: int

    @classmethod
    def of(cls, pages: Tensor, starts: Tensor, lengths: Tensor, most_rows: int) -> Self:
        """A sequence's rows are its last tokens. One that is shorter than its rows is padding."""
        rows = starts.diff()
        positions = lengths - rows
        unread_index = pages
        fields = starts[:-1], rows * (positions >= 0), positions, pages, pages, unread_index
        return cls(torch.stack(fields, dim=1), most_rows)

    def sequences(self) -> Iterator[tuple[slice, int, int]]:
        """Each one's rows, the position of the first, and its page."""
        for first, rows, position, page, *_ in self.table.tolist():
            if rows:
                yield slice(first, first + rows), position, page


def has_kernel(like: Tensor, key_dim: int, dim: int) -> bool:
    """A model with no weights is only being sized, and is taken to be bound for a Hopper GPU."""
    fits = like.dtype == torch.bfloat16 and key_dim == dim == KERNEL_DIM
    return fits and (has_kernels(like.device) or (like.is_meta and not is_portable(like.device)))


def fits_kernel(x: Inputs) -> bool:
    return all(has_kernel(each, x.k.shape[2], x.v.shape[2]) for each in x)


def page_shapes(heads: int, key_dim: int, dim: int, drafts: int = 0) -> tuple[tuple[int, ...], ...]:
    """Of the fp32 state, whose bytes the kernel orders in its own way, and of the open rows."""
    return (heads, key_dim, dim), (heads, CHUNK + drafts, key_dim + dim + _ROW_TAIL)


def launch_arguments(x: Inputs, table: Tensor, states: Tensor, open_rows: Tensor) -> tuple:
    qkv = (aligned(each.flatten(1)) for each in x[:3])
    logits = (each if each.stride(1) == 1 else each.contiguous() for each in x[3:5])
    return *qkv, *logits, *map(packed, x[5:]), table, states.flatten(1), open_rows.flatten(1)


def mix(x: Inputs, segments: Segments, layer: Hashable = None) -> Tensor:
    """The output, `[tokens, heads * dim]`. Differentiable. `layer` is its key in any `Prefix`."""
    assert not (segments.makes and segments.makes.length % CHUNK), "a prefix has no open chunk"
    run = _on_kernel if fits_kernel(x) else reference
    return segments.recur(layer, functools.partial(run, x, segments))


def reference(x: Inputs, segments: Segments, start: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output, and the state at the first segment's last boundary."""
    pasts: dict[int | None, Past] = {}
    if start is not None:
        pasts[None] = Past(start, x.v.new_empty(0))
    pieces, outputs = zip(*(each.split(segments.query_counts) for each in x[:5]), strict=True), []
    for index, (own, parent) in enumerate(zip(pieces, segments.parents, strict=True)):
        output, pasts[index] = sequence_reference(Inputs._make(own + x[5:]), pasts.get(parent))
        outputs.append(output)
    return torch.cat(outputs).flatten(1), pasts[0].state


def _on_kernel(x: Inputs, segments: Segments, start: Tensor | None) -> tuple[Tensor, Any]:
    out, states = _Rule.apply(segments.once(_schedule), start, *x)
    return out, states[0] if segments.makes else None


class _Schedule(NamedTuple):
    generations: list[Step]  # Each has segments whose parents are in the one before it.
    segments: int
    pages: int  # one for each parent. A prefix has the first.
    redone: Tensor  # the tokens that later segments redo
    spare_rows: Tensor  # where those leave a gradient for one of them
    owners: Tensor  # for which


def _schedule(segments: Segments) -> _Schedule:
    counts, parents = segments.query_counts, segments.parents
    prefix = [None] if segments.after else [0] if segments.makes else []
    continued = dict.fromkeys([*prefix, *(parent for parent in parents if parent is not None)])
    pages = {parent: page for page, parent in enumerate(continued)}
    *firsts, tokens = accumulate(counts, initial=0)
    fields, token_of_spare = [], dict[int, int]()
    for index, (first, rows, parent) in enumerate(zip(firsts, counts, parents, strict=True)):
        position = segments.key_counts[index] - rows
        fields.append([first, rows, position, pages.get(parent, -1), pages.get(index, -1), index])
        open_tokens = segments.tokens_of(index)[position - position % CHUNK : position]
        token_of_spare |= dict(enumerate(open_tokens.tolist(), tokens + index * CHUNK))
    redone, owners = np.unique(list(token_of_spare.values()), return_inverse=True)
    generations = []
    with torch.inference_mode(False):  # they are kept, and may serve a backward later
        for members in segments.generations:
            longest_first = sorted(members, key=counts.__getitem__, reverse=True)
            table = to_device([fields[i] for i in longest_first], segments.device, torch.int32)
            generations.append(Step(table, counts[longest_first[0]]))
        tables = [to_device(x, segments.device) for x in (redone, list(token_of_spare), owners)]
    return _Schedule(generations, len(counts), len(pages), *tables)


def _forward(
    x: Inputs, schedule: _Schedule, start: Tensor | None, images: Tensor | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the pages."""
    state, rows = page_shapes(x.v.shape[1], KERNEL_DIM, KERNEL_DIM)
    pages = (
        x.v.new_empty(schedule.pages, *state, dtype=torch.float32),
        x.v.new_empty(schedule.pages, *rows),
    )
    if start is not None:
        pages[0][0] = start
    for table, most_rows in schedule.generations:
        arguments = launch_arguments(x, table, *pages)
        torch.ops._fp8lora.delta_rule.default(*arguments, images, most_rows, False, out)
    return pages


def _backward(
    x: Inputs, schedule: _Schedule, start: Tensor | None, d_out: Tensor, d_ends: Any
) -> tuple[Any, ...]:
    """The gradients of `start`, of each value head's q, k and v, and of the gates' logarithms."""
    tokens, heads, dim = x.v.shape
    images = x.v.new_empty(tokens // CHUNK + 2 * schedule.segments, heads, dim, dim)
    pages, rows = _forward(x, schedule, start, images, None), tokens + CHUNK * schedule.segments
    found = [x.v.new_empty(rows, heads, dim) for _ in range(3)]
    found += [x.v.new_empty(rows, heads, dtype=torch.float32) for _ in range(2)]
    for depth, (table, _) in reversed(list(enumerate(schedule.generations))):
        has_sources = depth > 0 or start is not None
        d_starts = pages[0].new_empty(len(table), heads, dim, dim) if has_sources else None
        arguments = *launch_arguments(x, table, *pages), images, d_out, d_ends
        torch.ops._fp8lora.delta_rule_backward.default(*arguments, *found, d_starts)
        if d_starts is not None:
            d_ends = sum_by_owner(d_starts, table[:, _SOURCE].long(), schedule.pages)
    if count := len(schedule.redone):
        for gradient in found:
            others = sum_by_owner(gradient[schedule.spare_rows].float(), schedule.owners, count)
            gradient[schedule.redone] = (gradient[schedule.redone] + others).to(gradient.dtype)
    return None if start is None else d_ends[0], *(gradient[:tokens] for gradient in found)


class _Rule(torch.autograd.Function):
    """It saves only its inputs. The backward runs the forward again, for each chunk's state."""

    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, start: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, ctx.schedule = Inputs(*inputs), schedule
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(start, *x)
        out = x.v.new_empty(len(x.v), x.v[0].numel())
        return out, _forward(x, schedule, start, None, out)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_states: Tensor | None) -> tuple[Tensor | None, ...]:
        start, *inputs = ctx.saved_tensors
        x = Inputs(*(each.detach() for each in inputs))
        d_start, dq, dk, dv, *d_logs = _backward(x, ctx.schedule, start, aligned(d_out), d_states)
        dq, dk = (each.unflatten(1, (x.k.shape[1], -1)).sum(2) for each in (dq, dk))
        with torch.enable_grad():
            of_gates = [each.requires_grad_() for each in x[3:]]
            d_gates = torch.autograd.grad([x.log_decay(), x.log_strength()], of_gates, d_logs)
        return None, d_start, dq, dk, dv, *d_gates
