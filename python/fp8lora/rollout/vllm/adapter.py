"""The sampler's copy of the adapter, at addresses that never change."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8lora.interop.lora import active_adapters
from fp8lora.ops.projection import Adapter
from fp8lora.runtime.adapters import PackedAdapters, matrices_of


def _ranks(layers: Sequence[Any]) -> list[tuple[int, str, int]]:
    return [
        (index, lora.name, lora.down.weight.shape[0])
        for index, layer in enumerate(layers)
        for lora in active_adapters(layer)
    ]


class AdapterBuffers:
    """Buffers for CUDA graphs to capture. They are filled with what the trainer's GEMMs read."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._gemms: list[Sequence[Any]] = []
        self._ranks: list[list[tuple[int, str, int]]] = []
        self._buffers: list[Tensor] = []

    @property
    def largest_rank(self) -> int:
        return max((rank for ranks in self._ranks for _, _, rank in ranks), default=0)

    @torch.no_grad()
    def allocate(self, layers: Sequence[Any], signal: Tensor | None = None) -> Adapter | None:
        """For the layers that share one input."""
        self._gemms.append(layers)
        self._ranks.append(_ranks(layers))
        (adapter,) = PackedAdapters([layers]).pack(self._dtype)
        if adapter is None:
            return None
        a, b = adapter.a.clone(), adapter.b.clone()  # the compiler takes views for aliases
        self._buffers += [a, b]
        return Adapter(a, b, signal=signal)

    @torch.no_grad()
    def publish(self) -> None:
        if list(map(_ranks, self._gemms)) != self._ranks:
            raise RuntimeError(
                "the model's active adapters changed after the vLLM sampler started (switched, "
                "disabled, merged or resized): restore them, or start a new VLLMRollout"
            )
        adapters = PackedAdapters(self._gemms).pack(self._dtype)
        if self._buffers:
            torch._foreach_copy_(self._buffers, matrices_of(adapters))

    def scramble(self) -> None:
        """Writes a large random adapter, to find out whether the engine reads these buffers."""
        generator = torch.Generator(self._buffers[0].device).manual_seed(0)
        for matrix in self._buffers:
            matrix.normal_(std=0.5 * matrix.shape[1] ** -0.5, generator=generator)
