"""Requests whose tokens are known, and a drafter that knows some of them."""

import random
from contextlib import contextmanager

import pytest


def play(rollout, requests):
    """Each request's seed is its number."""
    results = {}
    with rollout.stream() as stream:
        for seed, (prompt, sampling) in enumerate(requests):
            stream.add(seed, prompt, sampling, seed)
        while len(stream):
            results |= stream.step()
    return [results[seed] for seed in range(len(requests))]


@contextmanager
def guessing(requests, completions, right):
    """After the drafter's own work, replaces a share of its drafts with the truth."""
    truth = [[*prompt, *c.token_ids] for (prompt, _), c in zip(requests, completions, strict=True)]
    chance = random.Random(0)
    from fp8lora.rollout.vllm.planned.speculator import Speculator

    def propose(self, batch, *arguments, stock=Speculator.propose, **options):
        drafts = stock(self, batch, *arguments, **options)
        rejected, seeds = arguments[5], arguments[9][batch.idx_mapping]
        lengths = batch.seq_lens[: batch.num_reqs] - rejected
        for row, (seed, length) in enumerate(zip(seeds.tolist(), lengths.tolist(), strict=True)):
            for depth, token in enumerate(truth[seed][length + 1 : length + 5]):
                if chance.random() < right:
                    drafts[row, depth] = token
        return drafts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Speculator, "propose", propose)
        yield
