"""Adapters stay whole on every rank, and so do their gradients, optimizer and files.

A GEMM is given the features of its adapter that the rank has. What comes back is then a part of the
whole gradient, with zeros for the other features, and the ranks add those up.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fp8lora.interop.experts import has_fp8_experts
from fp8lora.ops.adapter.packing import Rearranged
from fp8lora.parallel.cuts import COLUMNS, ROWS, Cut, take
from fp8lora.parallel.ranks import AWAITS_FSDP, Ranks, ranks_of

SHARE = "fp8lora_share"


class Share(NamedTuple):
    """On each module inside a split sublayer. A router has no cuts, but a partial gradient."""

    ranks: Ranks
    cuts: dict[str, Cut]  # by parameter


class _Features(NamedTuple):
    total: int
    own: list[range]


def share_of(layer: Any) -> Share | None:
    """Of a module, under any adapters."""
    return vars(layer.get_base_layer() if isinstance(layer, LoraLayer) else layer).get(SHARE)


def _features(layers: Sequence[Any], dim: int) -> _Features:
    """Of layers that lie one after another along `dim`."""
    count, own = 0, []
    for layer in layers:
        share, width = share_of(layer), layer.out_features if dim == ROWS else layer.in_features
        spans = [range(width)]
        cut = share.cuts.get(getattr(layer, "parameter_name", "weight")) if share else None
        if share and cut and cut.dim == dim:
            if width != sum(cut.widths):
                raise ValueError("this PEFT sizes adapters by one rank's experts: upgrade it")
            spans = cut.spans(share.ranks.index, share.ranks.size)
        own += [range(count + span.start, count + span.stop) for span in spans]
        count += width
    return _Features(count, own)


class SplitAdapters(NamedTuple):
    """For the packed matrices of some GEMMs, each `a` before its `b`."""

    ranks: Ranks
    features: list[_Features]

    @classmethod
    def of(cls, gemms: Sequence[Sequence[Any]]) -> "SplitAdapters | None":
        if not (share := next(filter(None, (share_of(layers[0]) for layers in gemms)), None)):
            return None
        pairs = ((_features(layers[:1], COLUMNS), _features(layers, ROWS)) for layers in gemms)
        return cls(share.ranks, [features for pair in pairs for features in pair])

    def own(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(_turned(matrices), self.features, strict=True)
        return _turned([take(matrix, ROWS, features.own) for matrix, features in pairs])

    def own_differentiably(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        return list(Rearranged.apply(self.own, self.whole_gradients, *matrices))

    def own_seeds(self, gemm: int, seeds: Tensor) -> Tensor:
        """For dropout. Ranks that read different features must not share a mask."""
        count, own = self.features[2 * gemm]
        return seeds if own == [range(count)] else seeds ^ self.ranks.index

    def whole_gradients(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """From those of `own`'s results, in one collective."""
        pairs = list(zip(_turned(gradients), self.features, strict=True))
        shapes = [torch.Size([*own.shape[:-2], count, own.shape[-1]]) for own, (count, _) in pairs]
        sizes = [shape.numel() for shape in shapes]

        def views(flat: Tensor) -> list[Tensor]:
            return list(map(Tensor.view, flat.split(sizes), shapes))

        parts = gradients[0].new_zeros(sum(sizes))
        for whole, (own, (_, spans)) in zip(views(parts), pairs, strict=True):
            for span, piece in zip(spans, own.split(list(map(len, spans)), ROWS), strict=True):
                whole.narrow(ROWS, span.start, len(span)).copy_(piece)
        return _turned(views(self.ranks.sum(parts)))


def _turned(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Between the matrices and how they lie in memory, with a row for each feature."""
    return [matrix if index % 2 else matrix.mT for index, matrix in enumerate(matrices)]


@contextmanager
def whole_adapter(model: nn.Module, config: Any) -> Iterator[None]:
    """For adding an adapter. It is whole, and has the first rank's values whatever the seeds."""
    if config.use_dora and hasattr(model, AWAITS_FSDP):
        raise ValueError("use_dora starts from whole weights: load the model without fsdp=True")
    if (ranks := ranks_of(model)) is None:
        yield
        return
    if config.use_dora or config.layer_replication:
        raise ValueError("tensor_parallel_size takes plain LoRA: no use_dora or layer_replication")
    for module in filter(has_fp8_experts, model.modules()):
        for name, cut in getattr(module, SHARE).cuts.items():
            stack = getattr(module, name)
            stack.ds_shape = list(stack.shape)  # Where PEFT looks for the whole shape of a shard.
            stack.ds_shape[cut.dim] = sum(cut.widths)
    earlier = set(model.parameters())
    yield
    for weight in model.parameters():
        if weight not in earlier and not weight.is_meta:
            dist.broadcast(weight.detach(), group=ranks.group, group_src=0)
