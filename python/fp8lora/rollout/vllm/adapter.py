"""The sampler's copy of the adapter, at addresses that never change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from fp8lora.nn.adapters import active_adapters
from fp8lora.ops.gemm import RANK_MULTIPLE


class _Slot(NamedTuple):
    """Where one adapter of one layer goes."""

    layer: LoraLinear
    adapter: str
    lora_a: Tensor
    lora_b: Tensor


class AdapterBuffers:
    """Buffers for CUDA graphs to capture, and the copies that fill them from the trainer."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._layers: list[LoraLinear] = []
        self._slots: list[_Slot] = []

    @property
    def largest_rank(self) -> int:
        return max((slot.lora_a.shape[0] for slot in self._slots), default=0)

    def allocate(self, layers: Sequence[Any]) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Returns `lora_a [R, K]` and a block-diagonal `lora_b [sum N, R]` for one shared input."""
        self._layers += layers
        rank = sum(layer.r[name] for layer in layers for name in active_adapters(layer))
        if rank == 0:
            return None, None
        rank += -rank % RANK_MULTIPLE
        outputs = sum(layer.out_features for layer in layers)
        lora_a = torch.zeros(rank, layers[0].in_features, dtype=self._dtype, device=self._device)
        lora_b = lora_a.new_zeros(outputs, rank)
        rows = ranks = slice(0, 0)
        for layer in layers:
            rows = slice(rows.stop, rows.stop + layer.out_features)
            for name in active_adapters(layer):
                ranks = slice(ranks.stop, ranks.stop + layer.r[name])
                self._slots.append(_Slot(layer, name, lora_a[ranks], lora_b[rows, ranks]))
        return lora_a, lora_b

    @torch.no_grad()
    def publish(self) -> None:
        """Copies the adapter in. Its scaling goes into `lora_a`, as it does in the trainer."""
        applied = [
            (layer, name, layer.r[name])
            for layer in self._layers
            for name in active_adapters(layer)
        ]
        if applied != [(slot.layer, slot.adapter, len(slot.lora_a)) for slot in self._slots]:
            raise RuntimeError(
                "the model's active adapters changed after the vLLM sampler started (switched, "
                "disabled, merged or resized): restore them, or start a new VLLMRollout"
            )
        for layer, name, lora_a, lora_b in self._slots:
            torch.mul(layer.lora_A[name].weight, layer.scaling[name], out=lora_a)
            lora_b.copy_(layer.lora_B[name].weight)

    def scramble(self) -> None:
        """Writes a large random adapter, to find out whether the engine reads these buffers."""
        generator = torch.Generator(self._device).manual_seed(0)
        for slot in self._slots:
            for matrix in (slot.lora_a, slot.lora_b):
                matrix.normal_(std=0.5 * matrix.shape[1] ** -0.5, generator=generator)
