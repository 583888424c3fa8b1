"""Two real processes over gloo give the gradient of one. This file is also the ranks' script."""

import runpy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

from fp8lora.tensor import FP8Stack, FP8Tensor, quantize, quantize_stack

run_ranks = runpy.run_path(str(Path(__file__).parents[1] / "parallel/conftest.py"))["run_ranks"]

# Even and uneven shards; cuts on a block boundary and through a block.
LAYERS = [(48, "row"), (64, "block"), (40, "block"), (45, "block"), (33, "row"), (24, "tensor")]
STACKS = [(4, "row"), (3, "block")]


class Layer(nn.Module):
    def __init__(self, inputs, outputs, scaling):
        super().__init__()
        values = torch.randn(outputs, inputs) * torch.logspace(-2, -0.5, outputs)[:, None]
        weight = quantize(values, scaling, block_size=(16, 32))
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.adapter = nn.Parameter(torch.randn(outputs, inputs) / 10)
        self.stored = (weight.qdata.view(torch.uint8).clone(), weight.scale, weight.block_size)

    def forward(self, x):
        assert type(self.weight) is FP8Tensor
        qdata, scale, block_size = self.stored
        assert torch.equal(self.weight.qdata.view(torch.uint8), qdata)
        assert torch.equal(self.weight.scale, scale) and self.weight.block_size == block_size
        return nn.functional.linear(x, self.weight) + x @ self.adapter.t()


class Experts(nn.Module):
    def __init__(self, count, scaling):
        super().__init__()
        experts = (expert.chunk(2) for expert in torch.randn(count, 24, 24) / 5)
        weight = quantize_stack(experts, count, scaling, block_size=(8, 16))
        self.weight, self.values = nn.Parameter(weight, requires_grad=False), weight.dequantize()
        self.adapter = nn.Parameter(torch.randn(24, 24) / 10)

    def forward(self, x):
        assert type(self.weight) is FP8Stack and torch.equal(self.weight.dequantize(), self.values)
        return sum(nn.functional.linear(x, w) for w in self.weight) + x @ self.adapter.t()


def build():
    torch.manual_seed(0)
    widths = [64] + [width for width, _ in LAYERS]
    layers = [Layer(k, *layer) for k, layer in zip(widths, LAYERS, strict=False)]
    return nn.Sequential(*layers, *(Experts(*stack) for stack in STACKS))


def run_as_one_rank():
    dist.init_process_group("gloo")
    rank, alone, sharded, replicated = dist.get_rank(), build(), build(), build()
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    for layer, (rows, _) in zip(sharded, LAYERS + STACKS, strict=True):
        local = layer.weight.to_local().qdata
        assert local.dtype == torch.float8_e4m3fn and len(local) == (rows + 1 - rank) // 2
    wrapped = nn.parallel.DistributedDataParallel(replicated)

    for batch in torch.randn(2, 8, 64):  # the second step gathers into the first one's buffers
        alone(batch).square().mean().backward()
        for model in (sharded, wrapped):
            model(batch.chunk(2)[rank]).square().mean().backward()
    for one, shard, replica in zip(alone, sharded, replicated, strict=True):
        torch.testing.assert_close(shard.adapter.grad.full_tensor(), one.adapter.grad)
        torch.testing.assert_close(replica.adapter.grad, one.adapter.grad)

    options = StateDictOptions(full_state_dict=True, ignore_frozen_params=True)
    trainable = {name: p for name, p in alone.named_parameters() if p.requires_grad}
    torch.testing.assert_close(get_model_state_dict(sharded, options=options), trainable)
    dist.barrier()


def test_fsdp_and_ddp_give_the_gradient_of_one_process():
    run_ranks(2, "cpu", __file__)
