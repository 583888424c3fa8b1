"""The experts' adapters: their packing, and their thin products."""

import pytest
import torch

from fp8lora.ops.adapter.grouped_low_rank import Term, over_tokens, to_ranks
from fp8lora.ops.adapter.packing import Factors
from fp8lora.ops.adapter.stack_packing import StackPacking

COUNTS = {
    "ragged": [130, 1, 0, 700, 17],
    "whole tiles": [0, 128, 0, 256, 0],
    "many experts": [1, 0, 3] * 100,
}


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize(("width", "ranks"), [(8, 8), (712, 32), (256, 40), (200, 136)])
@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
def test_each_expert_gets_its_own_products(
    random, assert_accurate, counts, width, ranks, is_gathered
):
    rows, low = random(sum(counts), width), random(sum(counts), ranks)
    x, tokens, factors = rows, None, random(len(counts), width, ranks)
    if is_gathered:
        x, tokens = rows[:99], torch.randint(99, (len(rows),), device=rows.device)
        rows = x[tokens]
    ends, own = torch.tensor(counts, device=x.device).cumsum(0).int(), rows.float().split(counts)
    wanted = torch.cat(list(map(torch.mm, own, factors.float())))
    assert_accurate(to_ranks(x, tokens, factors, ends), wanted)

    def by_expert(rows, low):
        pairs = zip(rows.float().split(counts), low.float().split(counts), strict=True)
        return torch.stack([wide.t() @ narrow for wide, narrow in pairs])

    term, other = Term(x, tokens, low), Term(random(len(rows), 392), None, random(*low.shape))
    for order in (slice(None), slice(None, None, -1)):
        sums, other_sums = over_tokens(*(term, other)[order], ends)[order]
        assert_accurate(sums, by_expert(rows, low))
        assert_accurate(other_sums, by_expert(other.x, other.low))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ranks", [(32,), (1,), (5, 12)], ids=str)
def test_a_stack_packs_into_pefts_delta_and_unpacks_its_gradient(random, ranks, dtype):
    count, n, k = 3, 40, 72
    factors = [
        Factors(random(count * r, k, dtype=dtype), random(n, r * count, dtype=dtype), 0.5, 0)
        for r in ranks
    ]
    packing = StackPacking(factors, count)
    leaves = [part.requires_grad_() for part in packing.parts]
    found, wanted = packing.pack_differentiably(torch.bfloat16), packing.reference(torch.bfloat16)
    assert all(map(torch.equal, found, wanted)) and found[0].mT.is_contiguous()
    delta = sum(
        torch.einsum("nre,erk->enk", b.view(n, -1, count), a.view(count, -1, k)) * 0.5
        for a, b in ((f.a.bfloat16().float(), f.b.bfloat16().float()) for f in factors)
    )
    torch.testing.assert_close(found[1].float() @ found[0].float(), delta)

    gradients = [random(*matrix.shape) for matrix in found]
    by_autograd = torch.autograd.grad(wanted, leaves, gradients)
    assert all(map(torch.equal, packing.unpack(gradients), by_autograd))
    assert all(map(torch.equal, torch.autograd.grad(found, leaves, gradients), by_autograd))
