"""FSDP2: each rank keeps a slice of every weight, and gathers one layer at a time."""

from typing import TypeGuard

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import GradientCheckpointingLayer

from fp8lora.training.world import World


def shard(root: nn.Module, device_type: str, world: World) -> None:
    """Shards each decoder layer, and what is left (embeddings, head) as one more unit."""
    if world.size == 1:
        raise ValueError("fsdp needs more than one process: start the run with torchrun")
    for weight in root.parameters():
        if weight.requires_grad:
            world.copy_from_main_(weight.detach())
    mesh = init_device_mesh(device_type, (world.size,))
    layers = [module for module in root.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in reversed(layers):
        fully_shard(layer, mesh=mesh)
    fully_shard(root, mesh=mesh)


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
