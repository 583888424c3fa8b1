"""Keeps weights that share an input side by side, so that one GEMM can read them as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..tensor import FP8Tensor

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _stacked_view(matrices: Sequence[Tensor]) -> Tensor | None:
    """The matrices as one, if each starts in memory where the one before it ends."""
    first, rows = matrices[0], 0
    columns, storage = first.shape[1], first.untyped_storage().data_ptr()
    for matrix in matrices:
        follows = matrix.storage_offset() == first.storage_offset() + rows * columns
        same_buffer = matrix.untyped_storage().data_ptr() == storage
        if not (follows and same_buffer and matrix.is_contiguous() and matrix.shape[1] == columns):
            return None
        rows += matrix.shape[0]
    return first.as_strided((rows, columns), (columns, 1))


def share_quantized_input(weights: Sequence[FP8Tensor]) -> bool:
    """Whether the weights treat their input and their gradient alike."""
    settings = {
        (w.qdata.shape[1], w.block_size[1], w.activations, w.backward, w.activation_bound)
        for w in weights
    }
    return len(settings) == 1


def join_weights(weights: Sequence[FP8Tensor]) -> FP8Tensor | None:
    """The weights stacked by rows with no copy of their FP8 bytes, or None if they cannot be."""
    first = weights[0]
    if len(weights) == 1:
        return first
    qdata = _stacked_view([weight.qdata for weight in weights])
    if qdata is None or not share_quantized_input(weights):
        return None
    (bn, bk), scales = first.block_size, [weight.scale for weight in weights]
    same_blocks = all(weight.block_size[0] == bn for weight in weights)
    if not same_blocks or any(weight.qdata.shape[0] % bn for weight in weights[:-1]):
        if bk < qdata.shape[1]:
            return None  # a block would straddle two weights
        bn = 1  # different per-tensor scales are exact as row scales
        scales = [
            w.scale.expand(-1, w.block_size[0]).reshape(-1, 1)[: w.qdata.shape[0]] for w in weights
        ]
    scale = _stacked_view(scales)
    return FP8Tensor(
        qdata,
        torch.cat(scales) if scale is None else scale,
        (bn, bk),
        dtype=first.dtype,
        activations=first.activations,
        backward=first.backward,
        activation_bound=first.activation_bound,
    )


def _pack(weights: Sequence[FP8Tensor]) -> None:
    for field in ("qdata", "scale"):
        parts = [getattr(weight, field) for weight in weights]
        if _stacked_view(parts) is None:
            views = torch.cat(parts).split([part.shape[0] for part in parts])
            for weight, view in zip(weights, views, strict=True):
                setattr(weight, field, view)


def pack_projections(model: nn.Module) -> None:
    """Moves each layer's Q/K/V into one buffer, and its gate/up, one group at a time."""
    for module in model.modules():
        for names in SIBLINGS:
            found = [getattr(getattr(module, name, None), "weight", None) for name in names]
            weights = [weight for weight in found if isinstance(weight, FP8Tensor)]
            layouts = {(w.qdata.device, w.qdata.shape[1], w.scale.shape[1]) for w in weights}
            if len(weights) == len(names) and len(layouts) == 1:
                _pack(weights)
