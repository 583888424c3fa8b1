"""From tokens to rows that are sorted by expert, and back. Nothing here waits for the device."""

import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor

from . import reference
from .backend import matches_reference, packed
from .general import write
from .quantize import Operand, Quantization
from .stages import use_row_kernel


class Routing(NamedTuple):
    """There is a row for each choice of each token. An expert's rows keep the tokens' order."""

    choices: Tensor  # [rows]: each one's index in the flattened choices
    experts: Tensor  # [rows]
    places: Tensor  # [tokens, choices]: each choice's row
    ends: Tensor  # [experts], int32

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> Self:
        """`chosen [tokens, choices]` holds experts' numbers, below `count`."""
        experts, choices = chosen.long().flatten().sort(stable=True)
        rows = torch.arange(len(choices), device=chosen.device)
        places = torch.empty_like(rows).scatter_(0, choices, rows).view(chosen.shape)
        numbers = torch.arange(count, device=chosen.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        return cls(choices, experts, places, ends)

    def gather(self, x: Tensor, quantization: Quantization) -> Operand:
        """Each row's token of `x [tokens, width]`. A `column_scale` is `[experts, width]`."""
        return self._rows(x, self.choices // self.places.shape[1], quantization)

    def quantize(self, rows: Tensor, quantization: Quantization) -> Operand:
        """The same, for what is in rows already."""
        return self._rows(rows, None, quantization)

    def combine(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each token's rows, times its `weights [tokens, choices]`, summed in fp32."""
        if _use_kernel(rows, Quantization()):
            return _launch_combine(rows, self.places, weights)
        out = rows.new_empty(len(self.places), rows.shape[1])
        write(out, combine_reference, rows, self.places, weights)
        return out

    def _rows(self, x: Tensor, tokens: Tensor | None, quantization: Quantization) -> Operand:
        run = _launch_gather if _use_kernel(x, quantization) else gather_reference
        return run(x, tokens, self.experts, quantization)


def gather_reference(
    x: Tensor, tokens: Tensor | None, experts: Tensor, quantization: Quantization
) -> Operand:
    rows = x if tokens is None else x.index_select(0, tokens)
    group, scales, bound = quantization
    if scales is None:
        return quantization.apply(rows)
    return Operand(rows, *reference.quantize_activations(rows, group, scales[experts], bound))


def combine_reference(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for choice in range(places.shape[1]):
        term = rows.index_select(0, places[:, choice]).float()
        total += term if weights is None else term * weights[:, choice, None]
    return total


def _launch_gather(
    x: Tensor, tokens: Tensor | None, experts: Tensor, quantization: Quantization
) -> Operand:
    x = packed(x)
    rows = quantization.allocate(x if tokens is None else x.new_empty(len(tokens), x.shape[1]))
    owners = None if quantization.column_scale is None else experts
    outputs = rows.value, *quantization.launch_arguments(rows)
    torch.ops._fp8lora.gather.default(x, tokens, owners, *outputs)
    return rows


def _launch_combine(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    out = rows.new_empty(len(places), rows.shape[1])
    weights = None if weights is None else packed(weights.float())
    torch.ops._fp8lora.combine.default(packed(rows), places, weights, out)
    return out


def _use_kernel(x: Tensor, quantization: Quantization) -> bool:
    return use_row_kernel(x, quantization) and _kernels_are_right(x.device)


@functools.cache
@torch.no_grad()
def _kernels_are_right(device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    values = torch.rand(40, 1160, generator=generator, device=device, dtype=torch.float32)
    x, weights = (values - 0.5).bfloat16(), values[:, :3]
    choices, experts, places, _ = Routing.of((values[:, 3:6] * 5).long(), 5)
    rows = x[choices // 3]
    pairs = [(_launch_combine(rows, places, weights), combine_reference(rows, places, weights))]
    for how in (Quantization(128), Quantization(x.shape[1], values[:5])):
        for source, tokens in ((x, choices // 3), (rows, None)):
            both = (run(source, tokens, experts, how) for run in (_launch_gather, gather_reference))
            pairs += zip(*(operand.as_results() for operand in both), strict=True)
    return matches_reference("routing", pairs)
