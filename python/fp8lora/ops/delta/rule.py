"""The gated delta rule over the segments of one row, in both directions.

A segment goes on from its parent as a sampler's sequence does from its last step: from a page.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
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
_MOST_KEPT_BYTES = 2**30  # of a layer's states, from its replay to its backward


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


class States(NamedTuple):
    """What a forward leaves: the parents' pages, and for a backward each chunk's first state."""

    ends: Tensor
    open_rows: Tensor
    images: Tensor | None


def _forward(
    x: Inputs, schedule: _Schedule, start: Tensor | None, out: Tensor | None, has_images: bool
) -> States:
    tokens, heads, dim = x.v.shape
    state, rows = page_shapes(heads, dim, dim)
    states = States(
        x.v.new_empty(schedule.pages, *state, dtype=torch.float32),
        x.v.new_empty(schedule.pages, *rows),
        x.v.new_empty(tokens // CHUNK + 2 * schedule.segments, *state) if has_images else None,
    )
    if start is not None:
        states.ends[0] = start
    for table, most_rows in schedule.generations:
        arguments = launch_arguments(x, table, *states[:2])
        torch.ops._fp8lora.delta_rule.default(*arguments, states.images, most_rows, False, out)
    return states


def _backward(
    x: Inputs,
    schedule: _Schedule,
    start: Tensor | None,
    states: States | None,
    d_out: Tensor,
    d_ends: Any,
) -> tuple[Any, ...]:
    """The gradients of `start`, of q and k in terms, of v, and of the gates' logarithms."""
    tokens, heads, dim = x.v.shape
    states = states or _forward(x, schedule, start, None, has_images=True)
    rows, width = tokens + CHUNK * schedule.segments, x.k[0].numel()
    found = [x.v.new_empty(rows, heads * dim // width, width) for _ in range(2)]
    found.append(x.v.new_empty(rows, heads * dim))
    found += [x.v.new_empty(rows, heads, dtype=torch.float32) for _ in range(2)]
    for depth, (table, _) in reversed(list(enumerate(schedule.generations))):
        has_sources = depth > 0 or start is not None
        d_starts = states.ends.new_empty(len(table), heads, dim, dim) if has_sources else None
        arguments = *launch_arguments(x, table, *states[:2]), states.images, aligned(d_out), d_ends
        torch.ops._fp8lora.delta_rule_backward.default(*arguments, *found, d_starts)
        if d_starts is not None:
            d_ends = sum_by_owner(d_starts, table[:, _SOURCE].long(), schedule.pages)
    if count := len(schedule.redone):
        for gradient in found:
            others = sum_by_owner(gradient[schedule.spare_rows].float(), schedule.owners, count)
            gradient[schedule.redone] = (gradient[schedule.redone] + others).to(gradient.dtype)
    return None if start is None else d_ends[0], *(gradient[:tokens] for gradient in found)


@torch.enable_grad()
def _through_gates(x: Inputs, d_logs: Sequence[Tensor], count: int) -> tuple[Tensor, ...]:
    """The gradients of the first `count` of the logits, the rates and the biases."""
    wanted = [each.detach().requires_grad_() for each in x[3 : 3 + count]]
    x = Inputs._make([*x[:3], *wanted, *x[3 + count :]])
    return torch.autograd.grad([x.log_decay(), x.log_strength()], wanted, d_logs)


class _Rule(torch.autograd.Function):
    """It saves only its inputs. The backward runs the forward again, for each chunk's state."""

    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, start: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, ctx.schedule = Inputs(*inputs), schedule
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(start, *x)
        out = x.v.new_empty(len(x.v), x.v[0].numel())
        return out, _forward(x, schedule, start, out, has_images=False).ends

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_ends: Tensor | None) -> tuple[Tensor | None, ...]:
        start, *inputs = ctx.saved_tensors
        x = Inputs(*inputs)
        d_start, dq, dk, dv, *d_logs = _backward(x, ctx.schedule, start, None, d_out, d_ends)
        dq, dk = (terms.sum(1).view(x.k.shape) for terms in (dq, dk))
        return None, d_start, dq, dk, dv.view(x.v.shape), *_through_gates(x, d_logs, 4)


def forward(x: Inputs, segments: Segments, keeps_states: bool) -> tuple[Tensor, States | None]:
    """`mix` without autograd, for a row that neither makes nor follows a prefix.

    The states spare `backward` a forward of its own. They are kept only while they are small.
    """
    if not fits_kernel(x):
        return reference(x, segments, None)[0], None
    out = x.v.new_empty(len(x.v), x.v[0].numel())
    keeps_states = keeps_states and out.nbytes * KERNEL_DIM // CHUNK <= _MOST_KEPT_BYTES
    states = _forward(x, segments.once(_schedule), None, out, keeps_states)
    return out, states if keeps_states else None


def backward(
    x: Inputs, segments: Segments, states: States | None, d_out: Tensor
) -> Sequence[Tensor]:
    """The gradients of q, k and v, as `convolve_backward` takes them, and of the two logits."""
    if fits_kernel(x):
        _, *d_qkv, d_log_decay, d_log_strength = _backward(
            x, segments.once(_schedule), None, states, d_out, None
        )
        return *d_qkv, *_through_gates(x, [d_log_decay, d_log_strength], 2)
    with torch.enable_grad():
        wanted = [each.detach().requires_grad_() for each in x[:5]]
        out, _ = reference(Inputs._make([*wanted, *x[5:]]), segments, None)
    return [gradient.flatten(1) for gradient in torch.autograd.grad(out, wanted, d_out)]
