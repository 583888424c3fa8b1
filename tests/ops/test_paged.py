import pytest
import torch

from fp8lora.ops.attention import flash, paged
from fp8lora.ops.attention.segments import Segments

pytestmark = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
COUNTS = [1, 15, 16, 17, 127, 128, 129, 257, 700, 2500, 0]
layouts = pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size"),
    [(32, 8, 128, 16), (9, 3, 64, 16), (20, 1, 128, 48), (4, 4, 64, 256)],
)


def make_cache(random, kv_heads, dim, page_size):
    """Its pages are shuffled, and hold NaN wherever no key is."""
    pages = -(-max(COUNTS) // page_size)
    table = torch.randperm(len(COUNTS) * pages, device="cuda").view(len(COUNTS), pages)
    whole = random(table.numel(), kv_heads, page_size, 2 * dim).transpose(1, 2)
    counts = torch.tensor(COUNTS, device="cuda", dtype=torch.int32)
    is_unused = torch.arange(pages * page_size, device="cuda") >= counts[:, None]
    whole[table] = whole[table].masked_fill(is_unused.view(-1, pages, page_size, 1, 1), torch.nan)
    starts = torch.arange(len(COUNTS) + 1, device="cuda", dtype=torch.int32)
    return paged.Paged(*whole.split(dim, -1), table.int(), starts, counts, 1, max(COUNTS))


@layouts
def test_decode_matches_fp32(random, assert_accurate, heads, kv_heads, dim, page_size):
    q, cache = 3 * random(len(COUNTS), heads, dim), make_cache(random, kv_heads, dim, page_size)
    assert_accurate(paged.decode(q, cache, 0.1), paged.reference(q.float(), cache, 0.1))


@layouts
def test_decode_gives_the_trainers_bits(random, heads, kv_heads, dim, page_size):
    if flash.flash3() is None:
        pytest.skip("needs vLLM's FlashAttention 3")
    assert paged.has_decode_kernel(torch.device("cuda", 0), dim)
    cache, counts = make_cache(random, kv_heads, dim, page_size), COUNTS[:-1]
    rows = list(zip(cache.page_table, counts, strict=False))
    k, v = (torch.cat([x[pages].flatten(0, 1)[:n] for pages, n in rows]) for x in cache[:2])
    q, segments = 3 * random(len(k), heads, dim), Segments(counts, [None] * len(counts), k.device)
    trainers = flash.fastest_forward(q, k, v, segments, dim**-0.5, None)[0]
    last = cache.key_counts.cumsum(0) - 1
    assert torch.equal(paged.attend(q[last], cache, dim**-0.5)[:-1], trainers[last[:-1]])
