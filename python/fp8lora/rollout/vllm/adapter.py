"""The sampler's copy of the adapter, at addresses that never change."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lora.interop.experts import adapts_stack
from fp8lora.interop.lora import active_adapters
from fp8lora.ops.projection import Adapter
from fp8lora.runtime.adapters import PackedAdapters


def _ranks(layers: Sequence[Any]) -> list[tuple[int, str, int]]:
    return [
        (index, lora.name, lora.down.weight.shape[0] // getattr(layer, "num_experts", 1))
        for index, layer in enumerate(layers)
        for lora in active_adapters(layer)
    ]


class _Followed(NamedTuple):
    read: Callable[[], list[Tensor]]
    buffers: list[Tensor]


class AdapterBuffers:
    """Buffers for CUDA graphs to capture. They are filled with what the trainer's GEMMs read."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._gemms: list[Sequence[Any]] = []
        self._ranks: list[tuple[Sequence[Any], list[tuple[int, str, int]]]] = []  # at the start
        self._buffers: list[Tensor] = []
        self._followed: list[_Followed] = []

    @property
    def largest_rank(self) -> int:
        return max((rank for _, ranks in self._ranks for _, _, rank in ranks), default=0)

    @torch.no_grad()
    def allocate(self, layers: Sequence[Any], signal: Tensor | None = None) -> Adapter | None:
        """For the layers that share one input, or for PEFT's wrapper of one parameter."""
        if any(adapts_stack(layer) and active_adapters(layer) for layer in layers):
            a, b = self.follow(layers, partial(self._pack, [layers]))
            return Adapter(a, b)
        self._gemms.append(layers)
        self._ranks.append((layers, _ranks(layers)))
        if not (packed := self._pack([layers])):
            return None
        a, b = (matrix.clone() for matrix in packed)  # the compiler takes views for aliases
        self._buffers += [a, b]
        return Adapter(a, b, signal=signal)

    @torch.no_grad()
    def follow(self, layers: Sequence[Any], read: Callable[[], list[Tensor]]) -> list[Tensor]:
        """For whatever `read` makes of their adapters. It is published by itself."""
        buffers = [tensor.clone() for tensor in read()]
        self._ranks.append((layers, _ranks(layers)))
        self._followed.append(_Followed(read, buffers))
        return buffers

    @torch.no_grad()
    def publish(self) -> None:
        if any(_ranks(layers) != ranks for layers, ranks in self._ranks):
            raise RuntimeError(
                "the model's active adapters changed after the vLLM sampler started (switched, "
                "disabled, merged or resized): restore them, or start a new VLLMRollout"
            )
        if self._buffers:
            torch._foreach_copy_(self._buffers, self._pack(self._gemms))
        for followed in self._followed:  # one at a time, since they are large
            torch._foreach_copy_(followed.buffers, followed.read())

    def _pack(self, gemms: Sequence[Sequence[Any]]) -> list[Tensor]:
        adapters = PackedAdapters(gemms)
        return adapters.matrices_of(adapters.pack(self.dtype))

    def scramble(self) -> None:
        """Writes a large random adapter, to find out whether the engine reads these buffers."""
        matrices = self._buffers + [b for f in self._followed for b in f.buffers]
        for seed, matrix in enumerate(matrices):
            generator = torch.Generator(matrix.device).manual_seed(seed)
            matrix.normal_(std=0.5 * matrix.shape[-1] ** -0.5, generator=generator)
