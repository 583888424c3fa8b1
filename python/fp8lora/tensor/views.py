"""Transposes and slices. Each result shares the FP8 bytes and has exactly the same values.

A stack of experts takes the same handlers, where `stack.py` lists them.
"""

import math
from typing import Any

import torch

from fp8lora.tensor.core import FP8Tensor, handles, unsupported

aten = torch.ops.aten


@handles(aten.detach.default, aten.alias.default)
def alias(weight: FP8Tensor) -> FP8Tensor:
    return weight._view(weight.qdata.detach(), weight.scale.detach())


@handles(aten.t.default)
def transposed(weight: FP8Tensor) -> FP8Tensor:
    return weight._view(weight.qdata.mT, weight.scale.mT, block_size=weight.block_size[::-1])


@handles(aten.transpose.int)
def _transpose(weight: FP8Tensor, dim0: int, dim1: int) -> FP8Tensor:
    axes = {_axis(weight, dim0), _axis(weight, dim1)}
    if len(axes) > 1 and axes != {-2, -1}:
        raise unsupported("aten.transpose", " of the experts' dimension")
    return transposed(weight) if len(axes) > 1 else alias(weight)


@handles(aten.permute.default)
def _permute(weight: FP8Tensor, dims: list[int]) -> FP8Tensor:
    first, second = dims
    return alias(weight) if _axis(weight, first) < _axis(weight, second) else transposed(weight)


def _axis(weight: FP8Tensor, dim: int) -> int:
    """Counted from the end, so that rows are -2 in a matrix and in a stack of them."""
    count = len(weight.shape)
    if not -count <= dim < count:
        raise IndexError(f"dimension {dim} is out of range for shape {tuple(weight.shape)}")
    return dim % count - count


@handles(aten.slice.Tensor)
def sliced(
    weight: FP8Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> FP8Tensor:
    dim, blocks = _axis(weight, dim), [1, *weight.block_size]  # Experts share no scale.
    size, block = weight.shape[dim], blocks[dim]
    kept = range(size)[start:end:step]
    qdata = aten.slice(weight.qdata, dim, start, end, step)

    if not kept:
        scale = weight.scale.narrow(dim, 0, 0)
    elif step == 1 and kept.start % block == 0 and block != size:
        scale = weight.scale.narrow(dim, kept.start // block, math.ceil(len(kept) / block))
    elif kept[0] // block == kept[-1] // block:
        scale, block = weight.scale.narrow(dim, kept.start // block, 1), len(kept)
    else:
        # The cut passes through blocks: describe it by smaller ones, with repeated scales.
        smaller = math.gcd(block, kept.start) if step == 1 else 1
        firsts = torch.arange(kept.start, kept.stop, smaller * step, device=weight.device)
        scale, block = weight.scale.index_select(dim, firsts // block), smaller

    blocks[dim] = block
    return weight._view(qdata, scale, block_size=tuple(blocks[1:]))


@handles(aten.split_with_sizes.default)
def _split_with_sizes(weight: FP8Tensor, sizes: list[int], dim: int = 0) -> list[FP8Tensor]:
    if sum(sizes) != weight.shape[dim]:
        raise ValueError(f"split sizes {sizes} do not add up to {weight.shape[dim]}")
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [sliced(weight, dim, at, at + size) for at, size in zip(starts, sizes, strict=True)]


@handles(aten.split.Tensor)
def _split(weight: FP8Tensor, size: int, dim: int = 0) -> list[FP8Tensor]:
    return [sliced(weight, dim, at, at + size) for at in range(0, weight.shape[dim], size)]


@handles(aten.select.int)
def _select(weight: FP8Tensor, dim: int, index: int) -> torch.Tensor:
    """One row or column is no longer a matrix, so it comes back as an ordinary tensor."""
    index = range(weight.shape[dim])[index]
    with torch.inference_mode(weight.is_inference()):
        return sliced(weight, dim, index, index + 1).dequantize().squeeze(dim)


@handles(aten.view.default, aten._unsafe_view.default)
def _view(weight: FP8Tensor, shape: list[int]) -> torch.Tensor:
    if list(shape) in ([-1], [weight.numel()]):
        with torch.inference_mode(weight.is_inference()):
            return weight._flattened()
    kept = (size in (own, -1) for size, own in zip(shape, weight.shape, strict=True))
    if len(shape) != len(weight.shape) or not all(kept):
        raise unsupported("aten.view", f" from {tuple(weight.shape)} to {tuple(shape)}")
    return alias(weight)


@handles(aten.as_strided.default)
def _as_strided(weight: FP8Tensor, size: Any, stride: Any, storage_offset: Any = None) -> FP8Tensor:
    if tuple(size) != weight.shape or tuple(stride) != weight.stride() or storage_offset:
        raise unsupported("aten.as_strided", " to another layout")
    return alias(weight)
