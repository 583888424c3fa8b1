"""The one place where PEFT's adapters become the matrices that a GEMM takes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from ..interop.lora import active_adapters
from ..ops.dropout import LEVELS, SEEDS, Dropout
from ..ops.packing import Factors, Group, Packing
from ..ops.projection import Adapter


class PackedAdapters:
    """The adapters that are active now, for several GEMMs. Each GEMM is a run of linear layers.

    Their values are read again by every `pack`, in one launch: many optimizers write to a
    parameter without leaving a sign that it changed.
    """

    def __init__(self, gemms: Sequence[Sequence[Any]], *, with_dropout: bool = False) -> None:
        self._count = len(gemms)
        self._adapted: list[int] = []  # the GEMMs that have any
        self._dropouts: list[tuple[list[int], list[int]]] = []  # their rank ends and thresholds
        groups = []
        for index, layers in enumerate(gemms):
            factors, thresholds, features = [], [], 0
            for layer in layers:
                for lora in active_adapters(layer):
                    dropout: Any = lora.dropout
                    dropped = round(dropout.p * LEVELS) if with_dropout and lora.drops_out else 0
                    boost = LEVELS / max(LEVELS - dropped, 1)
                    matrices = lora.down.weight, lora.up.weight
                    factors.append(Factors(*matrices, lora.scaling * boost, features))
                    thresholds.append(dropped)
                features += layer.out_features
            if factors:
                groups.append(Group(factors, features))
                self._adapted.append(index)
                self._dropouts.append(
                    (list(accumulate([f.padded_rank for f in factors])), thresholds)
                )
        self._packing = Packing(groups)
        self._drops_out = any(any(thresholds) for _, thresholds in self._dropouts)

    def pack(self, dtype: torch.dtype) -> list[Adapter | None]:
        """One for each GEMM, differentiable. Dropout draws from the device's generator."""
        matrices = self._packing.pack(dtype)
        dropouts: list[Dropout | None] = [None] * len(self._adapted)
        if self._drops_out:
            counts = [len(thresholds) for _, thresholds in self._dropouts]
            seeds = torch.randint(SEEDS, (sum(counts),), device=matrices[0].device).split(counts)
            dropouts = [
                Dropout(rank_ends, thresholds, own) if any(thresholds) else None
                for (rank_ends, thresholds), own in zip(self._dropouts, seeds, strict=True)
            ]
        adapters: list[Adapter | None] = [None] * self._count
        for i, index in enumerate(self._adapted):
            adapters[index] = Adapter(matrices[2 * i], matrices[2 * i + 1], dropouts[i])
        return adapters
