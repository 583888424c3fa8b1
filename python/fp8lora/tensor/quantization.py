"""From an ordinary weight to an `FP8Tensor`."""

from collections.abc import Sequence

import torch

from fp8lora.tensor.core import LOGICAL_DTYPES, FP8Tensor


def resolve_block_size(
    shape: Sequence[int], scaling: str, block_size: Sequence[int] = (128, 128)
) -> tuple[int, int]:
    """The `(bn, bk)` that `scaling` means for a weight of this shape."""
    rows, columns = shape
    if scaling == "row":
        return 1, columns
    if scaling == "tensor":
        return rows, columns
    if scaling != "block":
        raise ValueError(f"scaling must be 'row', 'block' or 'tensor', got {scaling!r}")
    match block_size:
        case [int(bn), int(bk)] if bn > 0 and bk > 0:
            return bn, bk
    raise ValueError(f"block_size must be two positive integers, got {block_size!r}")


def quantize(
    weight: torch.Tensor,
    scaling: str = "row",
    *,
    block_size: Sequence[int] = (128, 128),
    activations: str = "fp8",
    backward: str = "exact",
) -> FP8Tensor:
    """Quantizes `weight [N, K]` with one scale to each `"row"`, `"block"` or `"tensor"`."""
    if isinstance(weight, FP8Tensor):
        raise TypeError("weight is already an FP8Tensor; to requantize it, pass .dequantize()")
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"weight must be a non-empty matrix, got shape {tuple(weight.shape)}")
    if weight.dtype not in LOGICAL_DTYPES:
        raise TypeError(f"weight's dtype must be one of {LOGICAL_DTYPES}, got {weight.dtype}")
    block = resolve_block_size(weight.shape, scaling, block_size)
    values = weight.detach().float() if weight.dtype == torch.float64 else weight.detach()
    qdata, scale = torch.ops.fp8lora.quantize(values.contiguous(), list(block))
    return FP8Tensor(
        qdata, scale, block, dtype=weight.dtype, activations=activations, backward=backward
    )
