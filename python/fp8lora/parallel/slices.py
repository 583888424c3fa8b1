"""Loads only what FSDP2 will leave on a rank: some rows of each matrix, or some of the experts.

FSDP2 shards a model that has its adapters already. Until then each FP8 weight is a stand-in, with
the whole shape and no memory, and the model refuses to run.
"""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8lora.checkpoint.experts import on_device
from fp8lora.checkpoint.reader import check_bytes
from fp8lora.interop.experts import STACKS
from fp8lora.models.selection import frozen_weights, layers_in
from fp8lora.ops.checks import ceil_div
from fp8lora.parallel.loading import Recipe, install
from fp8lora.parallel.ranks import AWAITS_FSDP
from fp8lora.tensor import FP8Stack, FP8Tensor, resolve_block_size
from fp8lora.training.world import World

_SLICES = "fp8lora_slices"  # on a module: each stand-in's `_Slice`


class _Slice(NamedTuple):
    places: slice  # along the first dimension
    qdata: Tensor


def load_slices(model: Any, recipe: Recipe) -> None:
    """Of the matrices in its layers that end up in FP8."""
    world, inside = World.join(), tuple(f"{name}." for name in layers_in(model))
    for path in (name for name in recipe.selected if name.startswith(inside)):
        weights, stand_ins, slices = frozen_weights(model.get_submodule(path)), {}, {}
        if not all(recipe.gives_fp8(path, weight) for weight in weights.values()):
            continue
        for leaf, weight in weights.items():
            size = ceil_div(len(weight), world.size)
            start = min(size * world.rank, len(weight) - 1)  # The last ranks may have nothing.
            places = slice(start, min(start + size, len(weight)))
            own = _read(weight.detach(), leaf, places, recipe)
            check_bytes(f"{path}.{leaf}", own)
            stand_ins[leaf] = own._with(own.qdata[:1].expand(weight.shape), own.scale)
            slices[leaf] = _Slice(places, own.qdata)
        install(model, path, stand_ins)
        setattr(model.get_submodule(path), _SLICES, slices)


def _read(weight: Tensor, leaf: str, places: slice, recipe: Recipe) -> FP8Tensor:
    """The bytes in `places`, with the whole weight's grid of scales, in which theirs are right."""
    if isinstance(weight, FP8Tensor):
        qdata = weight.qdata[places].to(recipe.device, copy=True)
        return weight._with(qdata, weight.scale.to(recipe.device))
    own: FP8Tensor
    if leaf in STACKS:
        stored = on_device(weight, STACKS[leaf], torch.device("cpu"))
        experts = islice(stored, places.start, places.stop)
        count, step = places.stop - places.start, 1
        own = FP8Stack.join((list(map(recipe.as_fp8, parts)) for parts in experts), count)
        qdata = own.qdata
    else:
        step, _ = block = resolve_block_size(weight.shape, recipe.scaling, recipe.block_size)
        start, stop = places.start // step * step, ceil_div(places.stop, step) * step
        own = recipe._replace(scaling="block", block_size=block).as_fp8(weight[start:stop])
        qdata = own.qdata[places.start - start : places.stop - start].clone()
    scale = own.scale.new_ones(ceil_div(len(weight), step), *own.scale.shape[1:])
    scale.narrow(0, places.start // step, len(own.scale)).copy_(own.scale)
    return own._with(qdata, scale)


def await_fsdp(model: Any, device: torch.device) -> None:
    """Leaves what else the layers have in their files, and takes all the rest to `device`."""
    staying = {weight for layer in layers_in(model).values() for weight in layer.parameters()}
    staying.discard(next(model.parameters()))  # It tells `model.device`.
    for tensor in {*model.parameters(), *model.buffers()} - staying:
        tensor.data = tensor.data.to(device)
    setattr(model, AWAITS_FSDP, model.get_decoder().register_forward_pre_hook(_refuse))


def _refuse(*unused: Any) -> None:
    raise ValueError(
        "this model was loaded with fsdp=True, so a rank has only its slice: give it to an "
        "SFTTrainer with fsdp=True"
    )


def make_shardable(layer: nn.Module, device: torch.device) -> None:
    """Gives its stand-ins memory, with this rank's slice in its place, for FSDP2 to cut out."""
    for module in layer.modules():
        for leaf, own in vars(module).pop(_SLICES, {}).items():
            weight = getattr(module, leaf)
            qdata = own.qdata.new_empty(weight.shape)
            qdata[own.places] = own.qdata
            setattr(module, leaf, nn.Parameter(weight._with(qdata, weight.scale), False))
    layer.to(device)
