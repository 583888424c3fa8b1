"""The mask's statistics, and the three products against autograd through a stored mask."""

import pytest
import torch

from fp8lora.ops.adapter.dropout import LEVELS, SEEDS, Dropout, keeps

SHAPES = {
    "ragged": (77, 200, [8, 48, 120]),
    "one token": (1, 64, [32]),
    "large": (1500, 4096, [32, 64, 96]),
}


@pytest.mark.parametrize("p", [0.05, 0.5])
def test_masks_are_fair_and_independent(p):
    first, second = (~keeps(torch.tensor(s), round(p * LEVELS), 1024, 1024) for s in (7, 8))
    pairs = [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]
    pairs.append((first[:, 2:], first[:, :-2]))
    for events, chance in [(first, p), *((a & b, p * p) for a, b in pairs)]:
        assert abs(events.float().mean() - chance) < 4 * (chance / events.numel()) ** 0.5
    for dim in (0, 1):
        assert first.float().mean(dim).std() == pytest.approx((p * (1 - p) / 1024) ** 0.5, rel=0.1)


def test_the_extremes_keep_all_and_nothing():
    assert keeps(torch.tensor(SEEDS - 1), 0, 300, 301).all()
    assert not keeps(torch.tensor(SEEDS - 1), LEVELS, 300, 301).any()


@pytest.mark.parametrize("shape", SHAPES)
def test_products(device, random, assert_accurate, shape):
    tokens, width, rank_ends = SHAPES[shape]
    thresholds = [LEVELS // 3, 0, LEVELS // 20][: len(rank_ends)]
    seeds = torch.randint(SEEDS, (len(rank_ends),), device=device)
    x, a = random(tokens, width), random(rank_ends[-1], width)
    d_low, dx = random(tokens, rank_ends[-1]), random(tokens, width)

    def through_stored_masks(dtype):
        inputs = [t.to(dtype).requires_grad_() for t in (x.clone(), a.clone())]
        masks = (keeps(s, t, tokens, width) for s, t in zip(seeds, thresholds, strict=True))
        downs = inputs[1].tensor_split(rank_ends[:-1])
        low = torch.cat([(inputs[0] * m) @ d.t() for m, d in zip(masks, downs, strict=True)], 1)
        own_dx, da = torch.autograd.grad(low, inputs, d_low.to(dtype))
        return low, da, dx + own_dx

    expected = through_stored_masks(torch.float32), through_stored_masks(torch.bfloat16)
    dropout = Dropout(rank_ends, thresholds, seeds)
    dropout.add_x_gradient(dx, d_low, a.t().contiguous())
    found = dropout.down(x, a), dropout.a_gradient(x, d_low), dx
    for results in zip(found, *expected, strict=True):
        assert_accurate(*results)
