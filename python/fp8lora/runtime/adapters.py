"""The one place where PEFT's adapters become the matrices that a GEMM takes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lora.interop.experts import adapts_stack
from fp8lora.interop.lora import active_adapters
from fp8lora.ops.adapter.dropout import LEVELS, SEEDS, Dropout
from fp8lora.ops.adapter.packing import Factors, Group, Layout, Packing
from fp8lora.ops.adapter.stack_packing import StackPacking
from fp8lora.ops.projection import Adapter, AdapterGradients
from fp8lora.parallel.adapters import SplitAdapters


class _Adapted(NamedTuple):
    """A GEMM that has adapters, and what `Dropout` needs of each."""

    gemm: int
    rank_ends: list[int]
    thresholds: list[int]


class PackedAdapters:
    """The adapters that are active now, for several GEMMs. Each GEMM is a run of linear layers, or
    PEFT's wrapper of one parameter.

    Their values are read again by every `pack`, the linear layers' in one launch: many optimizers
    write to a parameter without leaving a sign that it changed.
    """

    def __init__(self, gemms: Sequence[Sequence[Any]], *, with_dropout: bool = False) -> None:
        self._count = len(gemms)
        self._adapted: list[_Adapted] = []
        self._stacks: list[StackPacking] = []
        groups, stacked = [], []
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
            if factors and adapts_stack(layers[0]):
                self._stacks.append(StackPacking(factors, layers[0].num_experts))
                stacked.append(_Adapted(index, [], []))
            elif factors:
                groups.append(Group(factors, features))
                rank_ends = list(accumulate([f.padded_rank for f in factors]))
                self._adapted.append(_Adapted(index, rank_ends, thresholds))
        self._adapted += stacked
        self._packing = Packing(groups)
        self._packings: list[Layout] = [self._packing, *self._stacks]
        self._split = SplitAdapters.of([gemms[adapted.gemm] for adapted in self._adapted])
        self._drops_out = any(any(adapted.thresholds) for adapted in self._adapted)
        self.parameters = [part for own in self._packings for part in own.parts]

    def draw_seeds(self) -> Tensor | None:
        """For one pass's dropout masks, from the device's generator."""
        if not self._drops_out:
            return None
        return torch.randint(SEEDS, (len(self.parameters) // 2,), device=self.parameters[0].device)

    def pack(self, dtype: torch.dtype, seeds: Tensor | None = None) -> list[Adapter | None]:
        """One for each GEMM. Call it without autograd."""
        matrices = [matrix for own in self._packings for matrix in own.pack(dtype)]
        return self.of(self._split.own(matrices) if self._split else matrices, seeds)

    def pack_differentiably(self, dtype: torch.dtype) -> list[Adapter | None]:
        matrices = [m for own in self._packings for m in own.pack_differentiably(dtype)]
        return self.of(self._split.own_differentiably(matrices) if self._split else matrices)

    def matrices_of(self, adapters: Sequence[Adapter | AdapterGradients | None]) -> list[Tensor]:
        """Each `a` and its `b`, with the stacks' last."""
        found: list[Any] = [adapters[adapted.gemm] for adapted in self._adapted]
        return [matrix for adapter in found for matrix in (adapter.a, adapter.b)]

    def of(self, matrices: Sequence[Tensor], seeds: Tensor | None = None) -> list[Adapter | None]:
        """The adapters whose `matrices_of` these are."""
        adapters: list[Adapter | None] = [None] * self._count
        first = 0
        for i, (index, rank_ends, thresholds) in enumerate(self._adapted):
            dropout = None
            if seeds is not None and any(thresholds):
                own = seeds[first : first + len(thresholds)]
                own = self._split.own_seeds(i, own) if self._split else own
                dropout = Dropout(rank_ends, thresholds, own)
            adapters[index] = Adapter(matrices[2 * i], matrices[2 * i + 1], dropout)
            first += len(thresholds)
        return adapters

    def unpack(self, gradients: Sequence[AdapterGradients | None]) -> list[Tensor]:
        """The gradients of `parameters`."""
        matrices = self.matrices_of(gradients)
        if self._split:
            matrices = self._split.whole_gradients(matrices)
        first = len(matrices) - 2 * len(self._stacks)
        results = self._packing.unpack(matrices[:first])
        for i, stack in enumerate(self._stacks):
            results += stack.unpack(matrices[first + 2 * i : first + 2 * i + 2])
        return results
