"""FSDP2's side of a weight: each rank holds some rows or experts, and they are gathered as FP8."""

from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.checks import FP8, ceil_div
from fp8lora.tensor.core import FP8Tensor, handles
from fp8lora.tensor.stack import FP8Stack

aten = torch.ops.aten


class _Shard(FP8Tensor):
    """A rank's part of dimension 0, along which no scale is shared."""

    def _whole(self, qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> FP8Tensor:
        raise NotImplementedError

    def _flattened(self) -> Self:
        # FSDP keeps this only to hold on to the storage.
        return self._with(self.qdata.view(-1), self.scale)

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor, ...], Any]:
        count, inner = outer_size[0], outer_size[1:]
        if inner != self.shape[1:]:
            raise NotImplementedError("an FP8Tensor can be sharded along dimension 0 only")
        parts = (self.qdata.view(torch.uint8), self.scale.view(torch.uint8))
        if count % mesh.size() == 0:
            return parts, count
        # With uneven shards, FSDP insists that every part has the padded shard's shape.
        shape = ceil_div(count, mesh.size()), *inner
        gaps = ([shape[dim] - t.shape[dim] for dim in reversed(range(t.dim()))] for t in parts)
        pads = ([side for gap in own for side in (0, gap)] for own in gaps)
        return tuple(map(F.pad, parts, pads)), count

    def fsdp_post_all_gather(
        self,
        gathered: tuple[Tensor, ...],
        count: int,
        param_dtype: torch.dtype,
        *,
        out: FP8Tensor | None = None,
    ) -> tuple[FP8Tensor, tuple[Tensor, ...]] | None:
        rows = slice(0, count, getattr(self, "whole_block_rows", 1))
        scale_bytes = gathered[1][rows, *map(slice, self.scale.view(torch.uint8).shape[1:])]
        scale = scale_bytes.clone(memory_format=torch.contiguous_format).view(torch.float32)
        if out is not None:
            # `out.qdata` is FSDP's own buffer. `.data` hides the refill from autograd, which
            # has saved these same scales for the backward.
            out.scale.data.copy_(scale)
            return None
        return self._whole(gathered[0][:count].view(FP8), scale, param_dtype), (scale,)


class FP8Shard(_Shard):
    """Rows of a matrix. Each has its own scales, so a shard may cut through blocks."""

    whole_block_rows: int

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"whole_block_rows": self.whole_block_rows}

    def _whole(self, qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> FP8Tensor:
        settings = super()._settings() | {"block_size": (self.whole_block_rows, self.block_size[1])}
        return FP8Tensor._wrap(qdata, scale, dtype, **settings)

    def _assign(self, source: Tensor, non_blocking: bool) -> None:
        if not isinstance(source, FP8Tensor) or source.block_size[1] != self.block_size[1]:
            return super()._assign(source, non_blocking)
        rows = torch.arange(source.shape[0], device=source.device)
        self.qdata.copy_(source.qdata, non_blocking)
        self.scale.copy_(source.scale[rows // source.block_size[0]], non_blocking)


class FP8StackShard(_Shard, FP8Stack):
    def _whole(self, qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> FP8Tensor:
        return FP8Stack._wrap(qdata, scale, dtype, **self._settings())

    def _assign(self, source: Tensor, non_blocking: bool) -> None:
        """FSDP fills a slice of a padded shard. Experts share no scales, so that is safe."""
        FP8Stack._assign(self._with(self.qdata, self.scale), source, non_blocking)


def _is_shard_shape(weight: FP8Tensor, size: list[int]) -> bool:
    if tuple(size[1:]) != weight.shape[1:]:
        return False
    if isinstance(weight, _Shard):
        return True
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
    return any(size[0] == ceil_div(weight.shape[0], count) for count in range(1, ranks + 1))


@handles(aten.new_zeros.default)
def _new_zeros(
    weight: FP8Tensor, size: list[int], *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    """FSDP makes room for a shard this way. Any other caller gets ordinary zeros."""
    if dtype is not None or not _is_shard_shape(weight, size):
        return weight.scale.new_zeros(size, dtype=dtype or weight.dtype, **options)
    qdata, scale = (
        t.new_zeros(size[0], *t.shape[1:], **options) for t in (weight.qdata, weight.scale)
    )
    if isinstance(weight, FP8Stack):
        return FP8StackShard._wrap(qdata, scale, weight.dtype, **weight._settings())
    bn, bk = weight.block_size
    settings = {"whole_block_rows": bn} | weight._settings() | {"block_size": (1, bk)}
    return FP8Shard._wrap(qdata, scale, weight.dtype, **settings)


@handles(aten.new_empty.default)
def _new_empty(
    weight: FP8Tensor, size: list[int], *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    """FSDP's share for a rank that is left without rows or experts."""
    return weight.scale.new_empty(size, dtype=dtype or weight.dtype, **options)
