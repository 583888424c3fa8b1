"""Requests that join a running engine, and the sampling settings that need more than vLLM has."""

from dataclasses import replace

import pytest
import torch

import fp8lora
from fp8lora.rollout import Sampling
from fp8lora.rollout.distribution import log_kept_mass
from fp8lora.rollout.stops import StopStrings


class Letters:
    def decode(self, ids):
        return "".join("abc"[token % 3] for token in ids)


@pytest.fixture(scope="module")
def model(lab):
    model = lab.policy(fp8lora.quantize_model(lab.base(), activations="bf16"))
    lab.update(model, seed=0)
    return model


@pytest.fixture(scope="module")
def rollout(lab, model):
    rollout = lab.start(model)
    yield rollout
    rollout.close()


@pytest.fixture
def results(rollout, monkeypatch):
    """What the engine reports, step by step."""
    engine, seen = rollout.llm.llm_engine, []
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: seen.append(step()) or seen[-1])
    return seen


def test_a_request_joins_while_another_decodes_and_finds_its_cache(lab, model, rollout, results):
    prompt, finished = lab.prompt(126), {}
    with rollout.stream() as stream:
        stream.add("long", lab.prompt(5), Sampling(40), seed=0)
        stream.add("first", prompt, Sampling(6), seed=1)
        while len(stream):
            finished |= (now := stream.step())
            if "first" in now:
                prompt = prompt + now["first"].token_ids + [7, 8]
                stream.add("second", prompt, Sampling(6), seed=2)
    assert list(finished) == ["first", "second", "long"]
    assert lab.gap(model, prompt, [finished["second"]]) < 0.05
    cached = [result.num_cached_tokens for step in results for result in step]
    assert cached[1] >= 128  # A block that the first turn's own tokens filled.


def test_late_requests_join_together_and_can_be_interrupted_before_that(lab, rollout):
    engine = rollout.llm.llm_engine
    with rollout.stream() as stream:
        counts = []
        for key in range(8):
            stream.add(key, lab.prompt(2), Sampling(60), seed=key)
            stream.step()
            counts.append(engine.get_num_unfinished_requests())
        pieces = stream.interrupt()
    assert counts == [1] * 4 + [5] * 4
    assert sorted(pieces) == list(range(8)) and len(stream) == 0
    assert pieces[0].token_ids and not pieces[7].token_ids


def test_a_stream_checks_its_requests_and_leaves_none_behind(lab, rollout):
    with pytest.raises(ValueError, match="prompt bad has token id 300"), rollout.stream() as stream:
        stream.add("good", lab.prompt(5), Sampling(30), seed=0)
        stream.step()
        stream.add("bad", [300], Sampling(1), seed=0)
    rollout.publish()
    assert not rollout.llm.llm_engine.has_unfinished_requests()


def test_a_prompts_seeds_do_not_depend_on_its_batch(lab, rollout):
    prompt, sampling = lab.prompt(9), Sampling(2)
    alone = rollout.generate([prompt], 4, sampling, seed=3)
    together = rollout.generate([lab.prompt(4), prompt, prompt], 4, sampling, seed=3)
    first, second, third = (
        [c.token_ids for c in cs] for cs in (alone, together[4:8], together[8:])
    )
    assert first == second != third


def test_min_p_has_the_trainers_meaning(lab, model, rollout):
    prompt, sampling = lab.prompt(7), Sampling(16, temperature=0.8, top_p=0.8, min_p=0.2)
    gaps = {sampling: [], replace(sampling, min_p=0.0): []}
    for completion in rollout.generate([prompt], 8, sampling, seed=0):
        logits = lab.logits(model, prompt, completion.token_ids)
        tokens = torch.tensor(completion.token_ids)
        whole = (logits / 0.8).log_softmax(-1)[range(16), tokens]
        for assumed, found in gaps.items():
            expected = whole - log_kept_mass(logits, tokens, assumed)
            found.append((expected - torch.tensor(completion.logprobs)).abs())
    right, without = (torch.cat(found).mean() for found in gaps.values())
    assert right < 0.06 < without / 4


def test_decoding_ends_at_a_stop_string(lab, rollout, results):
    sampling = Sampling(300, stop_strings=StopStrings(Letters(), ["abb", "cc"]))
    completions = rollout.generate([lab.prompt(6)], 8, sampling, seed=0)
    for completion in completions:
        text = Letters().decode(completion.token_ids)
        assert text.endswith(("abb", "cc")) and "abb" not in text[:-1] and "cc" not in text[:-1]
        assert not completion.truncated and len(completion.logprobs) == len(text)
    assert len(results) < max(len(completion.token_ids) for completion in completions) + 8
    rollout.publish()  # It fails if a request still holds its cache.
