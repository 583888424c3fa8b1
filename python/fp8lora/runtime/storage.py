"""Keeps weights that share an input side by side, so that one GEMM can read them as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fp8lora.models import SHARED_INPUTS
from fp8lora.ops.projection import Stored
from fp8lora.tensor import FP8Tensor


def _stacked_view(matrices: Sequence[Tensor]) -> Tensor | None:
    """Equally wide matrices as one, if each starts in memory where the one before it ends."""
    first = matrices[0]
    end = start = first.data_ptr()
    for matrix in matrices:
        if matrix.data_ptr() != end or not matrix.is_contiguous():
            return None
        end += matrix.nbytes
    elements, columns = (end - start) // first.itemsize, first.shape[1]
    if (first.storage_offset() + elements) * first.itemsize > first.untyped_storage().nbytes():
        return None  # separate allocations that happen to touch
    return first.as_strided((elements // columns, columns), (columns, 1))


def share_quantized_input(weights: Sequence[FP8Tensor]) -> bool:
    """Whether the weights treat their input and their gradient alike."""
    settings = {
        (w.qdata.shape[1], w.block_size[1], w.activations, w.backward, w.activation_bound)
        for w in weights
    }
    return len(settings) == 1


def join_stored(weights: Sequence[FP8Tensor]) -> Stored | None:
    """Weights that share a quantized input, stacked by rows with no copy of their FP8 bytes."""
    first = weights[0]
    if len(weights) == 1:
        return Stored(first.qdata, first.scale, first.block_size)
    qdata = _stacked_view([weight.qdata for weight in weights])
    if qdata is None:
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
    return Stored(qdata, torch.cat(scales) if scale is None else scale, (bn, bk))


def join_weights(weights: Sequence[FP8Tensor]) -> FP8Tensor | None:
    """The weights as one that shares their FP8 bytes, or None if they cannot be joined."""
    stored = join_stored(weights) if share_quantized_input(weights) else None
    if stored is None:
        return None
    return weights[0]._with(stored.qdata, stored.scale, block_size=stored.block_size)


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
        for names in SHARED_INPUTS:
            layers = [getattr(module, name, None) for name in names]  # some have no values
            found = [getattr(layer, "weight", None) for layer in layers if layer is not None]
            weights = [weight for weight in found if isinstance(weight, FP8Tensor)]
            layouts = {(w.qdata.device, w.qdata.shape[1], w.scale.shape[1]) for w in weights}
            has_memory = all(w.qdata.stride(0) for w in weights)  # unlike FSDP's stand-ins
            if len(weights) == len(found) > 1 and len(layouts) == 1 and has_memory:
                _pack(weights)
