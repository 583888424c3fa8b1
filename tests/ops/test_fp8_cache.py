import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.ops.attention import fp8_cache


def by_reference(heads):
    data, scale = fp8_cache.reference(heads.cpu())
    return data.double() * scale


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(-110, 120), st.integers(0, 2**16))
def test_a_rounded_head_is_near_and_exact_in_bf16(exponent, seed):
    generator = torch.Generator().manual_seed(seed)
    heads = (torch.randn(1, 5, 3, 64, generator=generator) * 2.0**exponent).bfloat16()
    found, _ = fp8_cache.rounded(heads, heads)
    assert torch.equal(found.double(), by_reference(heads))
    subnormal = heads.abs().amax(-1, keepdim=True).double().clamp_min(2.0**-100) * 2.0**-17
    assert ((found.double() - heads).abs() <= (heads.double().abs() / 16).maximum(subnormal)).all()


def test_a_head_of_zeros_stays_and_one_that_is_not_finite_shows(random):
    k = random(1, 4, 1, 64)
    k[0, 0], k[0, 1, 0, 5], k[0, 2, 0, 9] = 0, torch.nan, torch.inf
    found, _ = fp8_cache.rounded(k, k)
    assert not found[0, 0].any()
    assert found[0].isfinite().flatten(1).any(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("dim", [64, 96, 256, 512])
def test_the_pages_hold_what_the_trainer_sees(random, device, dim):
    qkv = random(1, 6, 9, dim) * (20 * random(1, 6, 9, 1)).exp2()
    k, v = qkv[:, :, 3:6].contiguous(), qkv[:, :, 6:]
    width = 128 if dim == 96 else dim
    cells = torch.full((3, 3, 16, fp8_cache.cell_bytes(width)), 255, dtype=torch.uint8)
    cells = cells.to(device).transpose(1, 2)
    cache, slots = fp8_cache.of_cells(cells, None), torch.tensor([47, 0, -1, 16, 15, -1]).to(device)
    fp8_cache.store(k, v, cache, slots)

    real = slots >= 0
    for role, (heads, rounded) in enumerate(zip((k, v), fp8_cache.rounded(k, v), strict=True)):
        assert torch.equal(rounded.double().cpu(), by_reference(heads))
        held = (cache[role].float() * cache.scales[..., role, None]).flatten(0, 1)[slots[real]]
        assert torch.equal(held[..., :dim], rounded[0, real].float()) and not held[..., dim:].any()
    for part in (cache.keys, cache.values, cache.scales):
        assert (part.view(torch.uint8) != 255).flatten(2).any(2).sum() == real.sum()
