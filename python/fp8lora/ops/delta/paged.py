"""A delta net over a sampler's pages, with the bits of the trainer's forward."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import aligned, packed
from fp8lora.ops.delta import convolution, rule
from fp8lora.ops.delta.reference import CHUNK, Inputs, Past, sequence_reference
from fp8lora.ops.delta.rule import Step


class Pages(NamedTuple):
    """A page is all of one sequence's past. Before its first token it may hold anything.

    If it has room for drafts, the next step may begin that many tokens before this one's end.
    """

    states: Tensor
    open_rows: Tensor
    windows: Tensor  # the convolution's last inputs, in a ring
    step: Step


class PageLayout(NamedTuple):
    """Of a page of each tensor in `Pages`."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, heads: int, key_dim: int, dim: int, taps: Tensor, drafts: int = 0) -> Self:
        window = taps.shape[1] - 1 + drafts, len(taps)
        dtypes = torch.float32, taps.dtype, taps.dtype
        return cls((*rule.page_shapes(heads, key_dim, dim, drafts), window), dtypes)

    @property
    def nbytes(self) -> int:
        parts = zip(self.shapes, self.dtypes, strict=True)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)

    def unused(self, device: torch.device) -> Pages:
        """For a trial run, in which every token is padding."""
        parts = zip(self.shapes, self.dtypes, strict=True)
        tensors = [torch.empty(1, *shape, dtype=dtype, device=device) for shape, dtype in parts]
        return Pages._make([*tensors, Step(torch.zeros(1, 6, dtype=torch.int32, device=device), 1)])


def convolve(x: Tensor, weight: Tensor, pages: Pages, widths: Sequence[int]) -> Sequence[Tensor]:
    """As `convolution.convolve`, but its pieces lie side by side, and padding gets anything."""
    y = x.new_empty(len(x), len(weight))
    if convolution.has_kernel(x, weight, widths):
        arguments = aligned(x), packed(weight), *pages.step, pages.windows.flatten(1)
        torch.ops._fp8lora.convolve_pages.default(*arguments, y)
        return y.split(list(widths), dim=1)
    for rows, position, page in pages.step.sequences():
        ring, earlier = pages.windows[page], min(position, weight.shape[1] - 1)
        places = torch.arange(position - earlier, position + rows.stop - rows.start) % len(ring)
        inputs = torch.cat([ring[places[:earlier]], x[rows, : len(weight)]])
        alone = Segments([len(inputs)], [None], x.device)
        y[rows] = convolution.reference(inputs, weight, alone)[earlier:]
        ring[places[-len(ring) :]] = inputs[-len(ring) :]
    return y.split(list(widths), dim=1)


def mix(x: Inputs, pages: Pages) -> Tensor:
    """The rule's output, `[tokens, heads * dim]`. Padding gets zeros."""
    out = x.v.new_empty(len(x.v), x.v[0].numel())
    if rule.fits_kernel(x):
        arguments = rule.launch_arguments(x, pages.step.table, pages.states, pages.open_rows)
        torch.ops._fp8lora.delta_rule.default(*arguments, None, pages.step.most_rows, True, out)
        return out
    out.zero_()
    width, drafts = x.k.shape[2] + x.v.shape[2] + 2, pages.open_rows.shape[2] - CHUNK
    for rows, position, page in pages.step.sequences():
        state, cells = pages.states[page], pages.open_rows[page].transpose(0, 1)
        open_rows, parity = cells[..., :width], cells[0, :, width]  # of the chunks in the state
        past = None
        if position:
            past = Past(state, open_rows[: (position - CHUNK * int(parity[0])) % (2 * CHUNK)])
        output, past = sequence_reference(x.of_tokens(rows), past, drafts)
        out[rows], open_rows[: len(past.open_rows)] = output.flatten(1), past.open_rows
        state.copy_(past.state)
        parity.fill_((position + len(output) - len(past.open_rows)) // CHUNK % 2)
    return out
