"""The sampler's copy of the adapter, at addresses that never change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lora.interop.lora import active_adapters
from fp8lora.ops.projection import Adapter
from fp8lora.runtime.adapters import PackedAdapters, matrices_of


def _ranks(layers: Sequence[Any]) -> list[tuple[int, str, int]]:
    return [
        (index, lora.name, layer.r[lora.name])
        for index, layer in enumerate(layers)
        for lora in active_adapters(layer)
    ]


class _Followed(NamedTuple):
    layers: Sequence[Any]
    ranks: list[tuple[int, str, int]]
    read: Callable[[], list[Tensor]]
    buffers: list[Tensor]


class AdapterBuffers:
    """Buffers for CUDA graphs to capture. They are filled with what the trainer's GEMMs read."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._gemms: list[Sequence[Any]] = []
        self._ranks: list[list[tuple[int, str, int]]] = []
        self._buffers: list[Tensor] = []
        self._followed: list[_Followed] = []

    @property
    def largest_rank(self) -> int:
        every = [*self._ranks, *(followed.ranks for followed in self._followed)]
        return max((rank for ranks in every for _, _, rank in ranks), default=0)

    @torch.no_grad()
    def allocate(self, layers: Sequence[Any], signal: Tensor | None = None) -> Adapter | None:
        """For the layers that share one input."""
        self._gemms.append(layers)
        self._ranks.append(_ranks(layers))
        (adapter,) = PackedAdapters([layers]).pack(self.dtype)
        if adapter is None:
            return None
        a, b = adapter.a.clone(), adapter.b.clone()  # the compiler takes views for aliases
        self._buffers += [a, b]
        return Adapter(a, b, signal=signal)

    @torch.no_grad()
    def follow(self, layers: Sequence[Any], read: Callable[[], list[Tensor]]) -> list[Tensor]:
        """For whatever `read` makes of the adapters of experts, or of a router."""
        buffers = [tensor.clone() for tensor in read()]
        self._followed.append(_Followed(layers, _ranks(layers), read, buffers))
        return buffers

    @torch.no_grad()
    def publish(self) -> None:
        has_changed = any(_ranks(f.layers) != f.ranks for f in self._followed)
        if has_changed or list(map(_ranks, self._gemms)) != self._ranks:
            raise RuntimeError(
                "the model's active adapters changed after the vLLM sampler started (switched, "
                "disabled, merged or resized): restore them, or start a new VLLMRollout"
            )
        adapters = PackedAdapters(self._gemms).pack(self.dtype)
        if self._buffers:
            torch._foreach_copy_(self._buffers, matrices_of(adapters))
        for followed in self._followed:  # one at a time, since they are large
            torch._foreach_copy_(followed.buffers, followed.read())

    def scramble(self) -> None:
        """Writes a large random adapter, to find out whether the engine reads these buffers."""
        matrices = self._buffers + [b for f in self._followed for b in f.buffers if b.numel()]
        generator = torch.Generator(matrices[0].device).manual_seed(0)
        for matrix in matrices:
            matrix.normal_(std=0.5 * matrix.shape[-1] ** -0.5, generator=generator)
