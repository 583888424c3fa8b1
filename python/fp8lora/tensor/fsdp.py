"""FSDP2's side of an `FP8Tensor`: each rank holds some rows, and they are gathered as FP8."""

from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F

from fp8lora.ops.checks import FP8, ceil_div
from fp8lora.tensor.core import FP8Tensor, handles

aten = torch.ops.aten


class FP8Shard(FP8Tensor):
    """A rank's rows of a weight. Each has its own scales, so a shard may cut through blocks."""

    whole_block_rows: int

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"whole_block_rows": self.whole_block_rows}

    def _flattened(self) -> Self:
        # FSDP keeps this only to hold on to the storage.
        return self._with(self.qdata.view(-1), self.scale)

    def _assign(self, source: torch.Tensor, non_blocking: bool) -> None:
        if not isinstance(source, FP8Tensor) or source.block_size[1] != self.block_size[1]:
            return super()._assign(source, non_blocking)
        rows = torch.arange(source.shape[0], device=source.device)
        self.qdata.copy_(source.qdata, non_blocking)
        self.scale.copy_(source.scale[rows // source.block_size[0]], non_blocking)

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[torch.Tensor, ...], Any]:
        rows, columns = outer_size
        if columns != self.shape[1]:
            raise NotImplementedError("an FP8Tensor can be sharded along dimension 0 only")
        parts = (self.qdata.view(torch.uint8), self.scale.view(torch.uint8))
        if rows % mesh.size() == 0:
            return parts, rows
        # With uneven shards, FSDP insists that every part has the padded shard's shape.
        missing = ceil_div(rows, mesh.size()) - self.shape[0]
        return tuple(F.pad(t, (0, columns - t.shape[1], 0, missing)) for t in parts), rows

    def fsdp_post_all_gather(
        self,
        gathered: tuple[torch.Tensor, ...],
        rows: int,
        param_dtype: torch.dtype,
        *,
        out: FP8Tensor | None = None,
    ) -> tuple[FP8Tensor, tuple[torch.Tensor, ...]] | None:
        scale_bytes = gathered[1][: rows : self.whole_block_rows, : self.scale.shape[1] * 4]
        scale = scale_bytes.clone(memory_format=torch.contiguous_format).view(torch.float32)
        if out is not None:
            # `out.qdata` is FSDP's own buffer. `.data` hides the refill from autograd, which
            # has saved these same scales for the backward.
            out.scale.data.copy_(scale)
            return None
        block_size = (self.whole_block_rows, self.block_size[1])
        settings = FP8Tensor._settings(self) | {"block_size": block_size}
        return FP8Tensor._wrap(gathered[0][:rows].view(FP8), scale, param_dtype, **settings), (
            scale,
        )


def _is_shard_shape(weight: FP8Tensor, size: list[int]) -> bool:
    if len(size) != 2 or size[1] != weight.shape[1]:
        return False
    if isinstance(weight, FP8Shard):
        return True
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
    return any(size[0] == ceil_div(weight.shape[0], count) for count in range(1, ranks + 1))


@handles(aten.new_zeros.default)
def _new_zeros(
    weight: FP8Tensor, size: list[int], *, dtype: torch.dtype | None = None, **options: Any
) -> torch.Tensor:
    """FSDP makes room for a shard this way. Any other caller gets ordinary zeros."""
    if dtype is not None or not _is_shard_shape(weight, size):
        return weight.scale.new_zeros(size, dtype=dtype or weight.dtype, **options)
    bn, bk = weight.block_size
    return FP8Shard._wrap(
        weight.qdata.new_zeros(size, **options),
        weight.scale.new_zeros((size[0], weight.scale.shape[1]), **options),
        weight.dtype,
        **({"whole_block_rows": bn} | weight._settings() | {"block_size": (1, bk)}),
    )
