"""From a model that is still backed by its files to one that holds a rank's part of each layer."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lora.checkpoint.experts import on_device, stored_matrices
from fp8lora.checkpoint.reader import check_bytes
from fp8lora.interop.experts import STACKS
from fp8lora.models import text_family
from fp8lora.nn.convert import install_linear
from fp8lora.nn.experts import install_stacks
from fp8lora.nn.linear import FP8Linear
from fp8lora.parallel.adapters import SHARE, Share
from fp8lora.parallel.cuts import COLUMNS, Cut, cuts_of, decoder_layers, is_fp8_matrix, take
from fp8lora.parallel.ranks import RANKS, Ranks, check_same_input
from fp8lora.tensor import FP8Stack, FP8Tensor, quantize
from fp8lora.training.world import World

_VECTOR = 8  # columns that the quantizing kernels read at a time


class Recipe(NamedTuple):
    """Which layers end up in FP8, and how."""

    selected: Collection[str]
    quantized: Collection[str]  # The other selected ones do only if they are stored so.
    scaling: str
    block_size: Sequence[int]
    modes: dict[str, Any]
    device: torch.device

    def gives_fp8(self, layer: str, weight: Tensor) -> bool:
        is_stored = all(isinstance(matrix, FP8Tensor) for matrix in stored_matrices(weight))
        return layer in self.selected and (is_stored or layer in self.quantized)

    def as_fp8(self, matrix: Tensor) -> FP8Tensor:
        if isinstance(matrix := matrix.to(self.device), FP8Tensor):
            return matrix
        return quantize(matrix, self.scaling, block_size=self.block_size, **self.modes)

    def blocks_of(self, weight: Tensor) -> tuple[int, ...] | None:
        """None if a row has one scale."""
        if isinstance(stored := stored_matrices(weight)[0], FP8Tensor):
            return stored.block_size if stored.scale.shape[COLUMNS] > 1 else None
        return tuple(self.block_size) if self.scaling == "block" else None


def install(model: nn.Module, path: str, weights: dict[str, Any]) -> None:
    """A linear layer's FP8 `weight`, or a layer's stacks."""
    module: Any = model.get_submodule(path)
    if "weight" not in weights:
        install_stacks(module, weights)
        return
    layer = FP8Linear(weights["weight"], module.bias).train(module.training)
    layer.in_features, layer.out_features = module.in_features, module.out_features  # for PEFT
    install_linear(model, path, layer)


def split(model: Any, size: int, recipe: Recipe) -> None:
    """Takes this rank's part of each decoder layer to its device, a matrix at a time."""
    blocks, by_module = set(), defaultdict[str, dict[str, Cut]](dict)
    for name, cut in cuts_of(model, size).items():
        path, _, leaf = name.rpartition(".")
        by_module[path][leaf] = cut
        if is_fp8_matrix(name):
            if not recipe.gives_fp8(path, weight := model.get_parameter(name)):
                raise ValueError(f"tensor_parallel_size needs {path} in FP8, and it is left out")
            blocks.add(recipe.blocks_of(weight))
    for block_size in sorted(filter(None, blocks)):
        cuts_of(model, size, block_size)
    World.join()
    splitter = _Splitter(Ranks.join(size), recipe)
    for path, own in by_module.items():
        splitter.split_module(model, path, own)
    splitter.mark(model, by_module)
    model.requires_grad_(False)  # as an adapter leaves it. Only then are its layers fused


@dataclass(frozen=True)
class _Splitter:
    ranks: Ranks
    recipe: Recipe

    def split_module(self, model: Any, path: str, cuts: dict[str, Cut]) -> None:
        module, fp8 = model.get_submodule(path), {}
        for leaf, cut in cuts.items():
            weight = getattr(module, leaf).detach()
            if is_fp8_matrix(name := f"{path}.{leaf}"):
                fp8[leaf] = (self._stack if leaf in STACKS else self._matrix)(weight, cut)
                check_bytes(name, fp8[leaf])
            else:
                weight = weight.dequantize() if isinstance(weight, FP8Tensor) else weight
                setattr(module, leaf, nn.Parameter(take(weight, cut.dim, self._spans(cut))))
        bias = getattr(module, "bias", None)
        if bias is not None and "bias" not in cuts and not self.ranks.is_first:
            module.bias = nn.Parameter(torch.zeros_like(bias))  # The sum must have it once.
        if fp8:
            install(model, path, fp8)

    def _stack(self, weight: Tensor, cut: Cut) -> FP8Stack:
        each = cut._replace(widths=cut.widths[:1])  # A gate and an up are quantized apart.
        experts = on_device(weight, len(cut.widths), torch.device("cpu"))
        return FP8Stack.join(([self._matrix(m, each) for m in own] for own in experts), len(weight))

    def _matrix(self, weight: Tensor, cut: Cut) -> FP8Tensor:
        """The bytes and the scales of this rank's part, as one rank would have them."""
        recipe = self.recipe
        if isinstance(weight, FP8Tensor):
            return recipe.as_fp8(_take_fp8(weight, cut.dim, self._spans(cut)))
        own = take(weight, cut.dim, self._spans(cut)).to(recipe.device)
        if recipe.scaling == "block" or (recipe.scaling == "row" and cut.dim != COLUMNS):
            return recipe.as_fp8(own)
        # Its scales also serve other ranks' values, whose largest stands in as more columns.
        largest = self.ranks.stack(own.abs().amax(1, keepdim=True)).amax(0)
        widened = torch.cat([own, largest.expand(-1, _VECTOR)], 1)
        return _take_fp8(recipe.as_fp8(widened), COLUMNS, [range(own.shape[1])])

    def _spans(self, cut: Cut) -> list[range]:
        return cut.spans(self.ranks.index, self.ranks.size)

    def mark(self, model: Any, by_module: dict[str, dict[str, Cut]]) -> None:
        family: Any = text_family(model)
        layers, beside = decoder_layers(model), family.layer.experts_beside
        blocks = family.layer.feed_forward.attribute, *([beside.router] if beside else [])
        inside = tuple(f"{name}.{block}." for name in layers for block in blocks)
        for path, module in model.named_modules():
            if path in by_module or path.startswith(inside):
                setattr(module, SHARE, Share(self.ranks, by_module.get(path, {})))
        for net in family.delta_nets(model):
            for name in ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"):
                setattr(net, name, getattr(net, name) // self.ranks.size)
            net.conv1d.in_channels = net.conv1d.out_channels = net.conv1d.groups = net.conv_dim
        for module in (model, model.get_decoder(), *layers.values()):
            setattr(module, RANKS, self.ranks)
        model.get_decoder().register_forward_pre_hook(check_same_input, with_kwargs=True)


def _take_fp8(weight: FP8Tensor, dim: int, spans: Sequence[range]) -> FP8Tensor:
    qdata = take(weight.qdata.view(torch.uint8), dim, spans).view(weight.qdata.dtype)
    blocks, scale = list(weight.block_size), weight.scale
    if scale.shape[dim] == 1:
        blocks[dim] = qdata.shape[dim]
    elif any(end % blocks[dim] for span in spans for end in (span.start, span.stop)):
        raise ValueError(f"this tensor_parallel_size cuts through blocks of {weight.block_size}")
    else:
        size = blocks[dim]
        scale = take(scale, dim, [range(span.start // size, span.stop // size) for span in spans])
    return weight._with(qdata, scale, block_size=tuple(blocks))
