"""A sampler's steps over pages, against the trainer's forward over the same sequences."""

import random as seeded

import numpy as np
import pytest
import torch

from fp8lora.ops.attention import fp8_cache, paged
from fp8lora.ops.attention.causal import attention, padded
from fp8lora.ops.attention.segments import Segments

SCALE = 0.11
# Around the ends of pages, tiles and spans. The last ones continue two prompts.
ALONE = [1, 16, 17, 127, 128, 129, 511, 512, 513, 1025, 2500]
LENGTHS = [*ALONE, 1100, 1, 30, 436, 437, 700, 512, *[9] * 20]
PARENTS = [*[None] * len(ALONE), None, *[len(ALONE)] * 5, None, *[len(ALONE) + 6] * 20]

on_the_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
layouts = pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size"),
    [
        (32, 8, 128, 16),
        (9, 3, 64, 16),
        (4, 2, 256, 16),
        (8, 1, 512, 16),
        (6, 2, 384, 32),
        (20, 1, 96, 48),
        (4, 4, 64, 1024),
        (72, 1, 64, 16),
    ],
)
caches = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
windows = pytest.mark.parametrize("window", [None, 5, 512, 700])


class Sequences:
    """Random heads for a row of segments, and caches that hold no more of them than they must."""

    def __init__(
        self, random, heads, kv_heads, dim, page_size, lengths=LENGTHS, parents=PARENTS, fp8=False
    ):
        self.q = 2 * random(sum(lengths), heads, dim)
        self.k, self.v = random(2, sum(lengths), kv_heads, dim)
        self.fp8 = fp8
        if fp8:  # or a neighbour's scale would do
            self.k, self.v = (x * random(len(x), kv_heads, 1).exp() for x in (self.k, self.v))
        self.segments, self.page_size = Segments(lengths, parents, self.q.device), page_size
        tokens = self.segments.keys_from_tokens.rows.cpu().numpy()
        self.tokens = np.split(tokens, np.cumsum(self.segments.key_counts)[:-1])

    def trainers(self, window, dtype=torch.bfloat16):
        k, v = fp8_cache.rounded(self.k[None], self.v[None]) if self.fp8 else (self.k, self.v)
        heads = (x.to(dtype).flatten(0, -3) for x in (self.q, k, v))
        return attention(*heads, self.segments, SCALE, window)

    def step(self, requests, window, drafts=0):
        """Of `(sequence, keys, queries)`: the queries' tokens, and the cache. Pages are shuffled,
        shared where their keys are, and hold NaN wherever no query looks."""
        size, pages, rows, stored = self.page_size, {}, [], {}
        for sequence, keys, queries in requests:
            tokens = self.tokens[sequence][:keys]
            ends = [tokens[first : first + size][-1] for first in range(0, keys, size)]
            rows.append([pages.setdefault(end, len(pages)) for end in ends])
            for place in range(max(0, keys - queries + 1 - (window or keys)), keys):
                stored[rows[-1][place // size], place % size] = tokens[place]
        order, width = np.random.default_rng(0).permutation(len(pages)), max(map(len, rows)) + 3
        table = order[np.array([row + [0] * (width - len(row)) for row in rows])]

        _, keys, queries = zip(*requests, strict=True)
        tables = table, np.cumsum([0, *queries]), keys
        tables = (torch.tensor(t, dtype=torch.int32, device=self.q.device) for t in tables)
        asked = np.concatenate([self.tokens[s][k - q : k] for s, k, q in requests])
        page, slot = np.array(list(stored)).T
        held = order[page], slot, np.array(list(stored.values()))
        return asked, self._cache(
            len(pages), *held, paged.Step(*tables, max(queries), drafts=drafts)
        )

    def _cache(self, pages, page, slot, tokens, step):
        heads = torch.cat([padded(self.k), padded(self.v)], dim=2)
        width = fp8_cache.cell_bytes(heads.shape[2] // 2) // 2 if self.fp8 else heads.shape[2]
        whole = heads.new_full((pages, heads.shape[1], self.page_size, width), torch.nan)
        cells = whole.transpose(1, 2)
        if not self.fp8:
            cells[page, slot] = heads[tokens]
            return paged.Paged(*cells.chunk(2, dim=-1), step)
        cache = fp8_cache.of_cells(cells, step)
        slots = torch.tensor(page * self.page_size + slot, device=heads.device)
        fp8_cache.store(self.k[tokens][None], self.v[tokens][None], cache, slots)
        return cache

    def requests(self, most_queries, seed):
        """For seed 0 each sequence's last tokens, and otherwise any."""
        draw, requests = seeded.Random(seed), []
        for sequence, tokens in enumerate(self.tokens):
            keys = draw.randint(1, len(tokens)) if seed else len(tokens)
            queries = draw.choice([1, most_queries, draw.randint(1, most_queries)])
            requests.append((sequence, keys, min(keys, queries)))
        return requests


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("most_queries", [1, 3, 40])
@caches
def test_a_step_matches_fp32(random, assert_accurate, most_queries, window, fp8):
    sequences = Sequences(random, 4, 2, 64, 16, [1, 17, 600, 3, 40], [None, None, None, 2, 2], fp8)
    asked, cache = sequences.step(sequences.requests(most_queries, 0), window)
    found = paged.attend(sequences.q[asked], cache, SCALE, window)
    assert_accurate(found, sequences.trainers(window, torch.float32)[asked])


@on_the_gpu
@layouts
@windows
@caches
def test_any_step_gives_the_trainers_bits(random, heads, kv_heads, dim, page_size, window, fp8):
    sequences = Sequences(random, heads, kv_heads, dim, page_size, fp8=fp8)
    trainers = sequences.trainers(window)
    for most_queries, seed in [(1, 0), (1, 1), (3, 0), (3, 2), (5, 0), (700, 0), (700, 3)]:
        asked, cache = sequences.step(sequences.requests(most_queries, seed), window)
        for _ in range(2):  # as two layers would, on one plan
            found = paged.attend(sequences.q[asked], cache, SCALE, window)
            assert torch.equal(found, trainers[asked]), (most_queries, seed)


@on_the_gpu
def test_a_group_reads_its_prompts_spans_once(random):
    sequences = Sequences(random, 8, 2, 64, 16, [1100, *[9] * 8], [None, *[0] * 8])
    asked, cache = sequences.step(sequences.requests(1, 0)[1:], None)
    paged.attend(sequences.q[asked], cache, SCALE)
    [plan] = cache.step._plans.values()
    assert plan.counts[:2].tolist() == [2, 8]


@on_the_gpu
def test_drafts_beside_a_prompt_are_decoded(random):
    sequences = Sequences(random, 8, 2, 64, 16, [1100, 700, 300], [None] * 3)
    asked, cache = sequences.step([(0, 1100, 5), (1, 700, 2), (2, 300, 200)], None, drafts=4)
    found = paged.attend(sequences.q[asked], cache, SCALE)
    assert torch.equal(found, sequences.trainers(None)[asked])
    [plan] = cache.step._plans.values()
    assert plan.counts[:3].tolist() == [3, 2, 2]  # whole spans, short ones, and the prompt's tiles


def test_padding_gets_zeros(random):
    sequences = Sequences(random, 4, 2, 64, 16, [600, 20, 30], [None] * 3)
    asked, cache = sequences.step(sequences.requests(1, 0), None)
    cache.step.key_counts[1] = 0
    q = torch.cat([sequences.q[asked], torch.full_like(sequences.q[:5], torch.nan)])
    is_zero = (paged.attend(q, cache, SCALE) == 0).flatten(1).all(1)
    assert is_zero.tolist() == [False, True, False, *[True] * 5]


@on_the_gpu
@windows
def test_a_graph_follows_the_lengths(random, window):
    sequences = Sequences(random, 8, 2, 128, 16, [2500] * 3, [None] * 3)
    _, cache = sequences.step([(index, 2500, 1) for index in range(3)], None)
    trainers, q, step = sequences.trainers(window), sequences.q[:3].clone(), cache.step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged.attend(q, cache, SCALE, window)
    for counts in ([1, 512, 2500], [2049, 513, 7]):
        asked = [tokens[count - 1] for tokens, count in zip(sequences.tokens, counts, strict=True)]
        step.key_counts.copy_(torch.tensor(counts))
        q.copy_(sequences.q[np.array(asked)])
        graph.replay()
        assert torch.equal(out, trainers[np.array(asked)])
