"""Argument checks, shared by the kernels and the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def scale_grid(shape: Sequence[int], block_size: Sequence[int]) -> tuple[int, int]:
    if len(block_size) != 2 or block_size[0] < 1 or block_size[1] < 1:
        raise ValueError(f"block_size must be two positive integers, got {tuple(block_size)}")
    return ceil_div(shape[0], block_size[0]), ceil_div(shape[1], block_size[1])


def check_tensor(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | None],
    device: torch.device | None = None,
) -> None:
    """`None` in `shape` stands for any size."""
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {allowed}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, the other operands on {device}")
    found = tensor.shape
    matches = len(found) == len(shape)
    for dim, size in enumerate(shape):
        matches = matches and (size is None or size == found[dim])
    if not matches:
        wanted_text = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted_text}], got {list(found)}")


def check_row_major(name: str, matrix: Tensor) -> None:
    if matrix.shape[0] > 0 and matrix.shape[1] > 1 and matrix.stride(1) != 1:
        raise ValueError(
            f"{name} must have stride 1 along its last dimension, got strides {matrix.stride()}; "
            "call .contiguous() on it"
        )


def check_weight(qdata: Tensor, scale: Tensor, block_size: Sequence[int]) -> None:
    check_tensor("qdata", qdata, (FP8,), (None, None))
    check_row_major("qdata", qdata)
    grid = scale_grid(qdata.shape, block_size)
    if scale.shape != grid:
        raise ValueError(
            f"scale must have shape {list(grid)} for qdata {list(qdata.shape)} in blocks of "
            f"{tuple(block_size)}, got {list(scale.shape)}"
        )
    check_tensor("scale", scale, (torch.float32,), grid, qdata.device)


def check_stack(qdata: Tensor, scale: Tensor, block_size: Sequence[int]) -> None:
    check_tensor("qdata", qdata, (FP8,), (None, None, None))
    if qdata.shape[0] == 0:
        raise ValueError("qdata must hold at least one expert")
    check_tensor("scale", scale, (torch.float32,), (qdata.shape[0], None, None), qdata.device)
    check_weight(qdata[0], scale[0], block_size)


def check_modes(activations: str, backward: str) -> None:
    if activations not in ("fp8", "bf16"):
        raise ValueError(f"activations must be 'fp8' or 'bf16', got {activations!r}")
    if backward not in ("exact", "fp8"):
        raise ValueError(f"backward must be 'exact' or 'fp8', got {backward!r}")


def check_pair(first_name: str, first: object, second_name: str, second: object) -> None:
    if (first is None) != (second is None):
        raise ValueError(f"{first_name} and {second_name} must be given together")
