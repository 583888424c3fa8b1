"""LoRA dropout inside the fused layer."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from twins import assert_same_step, build, distance, fused_layers, step, tokens

from fp8lora.ops.adapter import dropout
from fp8lora.runtime.adapters import PackedAdapters

P = 0.25
ORDER = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class FixedMask(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, x):
        seed = torch.tensor(self.seed, device=x.device)
        keeps = dropout.keeps(seed, int(P * dropout.LEVELS), *x.flatten(0, 1).shape)
        return x * keeps.view_as(x) / (1 - P)


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.usefixtures("attention")
def test_matches_peft_given_the_same_masks(device, scaling):
    fused, stock = build(device, scaling=scaling, lora={"lora_dropout": P})
    for name, module in stock.named_modules():
        if (leaf := name.rpartition(".")[2]) in ORDER:
            module.lora_dropout["default"] = FixedMask(ORDER.index(leaf))
    assert fused_layers(fused, device) == 2
    seeds = itertools.cycle(range(len(ORDER)))

    def in_order(adapters):
        count = len(adapters.parameters) // 2
        return torch.tensor(list(itertools.islice(seeds, count)), device=device)

    with mock.patch.object(PackedAdapters, "draw_seeds", in_order):
        assert_same_step(fused, stock, device)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("attention")
def test_recomputation_regenerates_the_masks(device, reentrant):
    fused, _ = build(device, lora={"lora_dropout": P})

    def gradient(seed):
        torch.manual_seed(seed)
        return step(fused, tokens(device))[1]

    plain = gradient(0)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert distance(gradient(0), plain) < (1e-6 if device == "cpu" else 2**-7)
    assert distance(gradient(1), plain) > 0.1


def test_evaluation_drops_nothing():
    fused, stock = build("cpu", lora={"lora_dropout": P})
    fused(tokens("cpu"))
    assert_same_step(fused.eval(), stock.eval())
