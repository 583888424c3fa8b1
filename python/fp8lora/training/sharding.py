"""FSDP2: each rank keeps a slice of every weight, and gathers one layer at a time."""

from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from fp8lora.models.selection import layers_in
from fp8lora.parallel.ranks import AWAITS_FSDP
from fp8lora.parallel.slices import make_shardable
from fp8lora.training.world import World


def shard(root: nn.Module, device: torch.device, world: World) -> None:
    """Shards each decoder layer, and what is left (embeddings, head) as one more unit."""
    if world.size == 1:
        raise ValueError("fsdp needs more than one process: start the run with torchrun")
    for name, weight in root.named_parameters():
        is_gathered_by_torchao = type(weight).__name__ == "WeightWithDynamicFloat8CastTensor"
        if is_gathered_by_torchao and len(weight) % world.size:  # It does not pad a slice.
            raise ValueError(
                f"enable_fsdp_float8_all_gather needs equal slices, and {world.size} ranks do not "
                f"divide the {len(weight)} rows of {name.removeprefix('model.')}"
            )
    mesh = init_device_mesh(device.type, (world.size,))
    for unit in (*reversed(layers_in(root).values()), root):
        if unit is not root:
            make_shardable(unit, device)
        for weight in unit.parameters():
            if weight.requires_grad and not is_sharded(weight):
                world.copy_from_main_(weight.detach())
        fully_shard(unit, mesh=mesh)
    for module in root.modules():
        if refusal := vars(module).pop(AWAITS_FSDP, None):
            refusal.remove()


def is_sharded(tensor: Tensor) -> TypeGuard[DTensor]:
    return isinstance(tensor, DTensor)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(like: Tensor, tensor: Tensor) -> Tensor:
    """A copy of the whole `tensor`, on `like`'s device and sliced as it is."""
    tensor = tensor.to(like.device, copy=True)
    if is_sharded(like):
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor
