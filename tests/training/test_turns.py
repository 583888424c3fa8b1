"""Many turns, and many rollouts, without vLLM: the right tokens, for work in proportion."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.rollout import Completion, Sampling
from fp8lora.rollout.driver import Driver, Turn
from fp8lora.rollout.rounds import Rounds
from fp8lora.rollout.transformers import TransformersRollout

WINDOWED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32}
SHARED_KEYS |= {"layer_types": WINDOWED["layer_types"] * 2, "hidden_size_per_layer_input": 0}


def play(stream, scripts):
    with (driver := Driver()).on(stream, seed=0):
        plays = list(map(driver.start, scripts))
        while driver:
            driver.advance()
    return [each.result for each in plays]


def dialogue(prompt, rooms, stops=()):
    """Returns each turn's prompt and completion. Between two turns come a few more tokens."""
    turns = []
    for room in rooms:
        completion = yield Turn(prompt, Sampling(room, stop_token_ids=stops))
        turns.append((prompt, completion))
        prompt = prompt + completion.token_ids + [9] * (1 + len(prompt) % 4)
    return turns


class Counting:
    """A sampler whose every token is its position, and which stops at a multiple of 50."""

    def __init__(self):
        self.tokens = 0

    def generate(self, prompts, num_generations, sampling, seed):
        completions = []
        for prompt in prompts:
            room = min(sampling.max_new_tokens, -len(prompt) % 50 + 1)
            ids = list(range(len(prompt), len(prompt) + room))
            assert len(prompt) + sampling.max_new_tokens <= prompt[0]  # Its limit.
            completions += [Completion(ids, [-i for i in ids], ids[-1] % 50 > 0)] * num_generations
            self.tokens += len(prompt) + room
        return completions


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=12))
def test_in_rounds_each_request_gets_what_it_would_alone(requests):
    def scripts(requests):
        return [dialogue([length + room] * length, [room]) for length, room in requests]

    together = play(Rounds(Counting(), 0, 2), scripts(requests))
    assert together == [play(Rounds(Counting(), 0, 2), scripts([r]))[0] for r in requests]


def test_a_sampler_that_cuts_a_completion_short_itself_is_not_asked_for_more():
    class Brief:
        def generate(self, prompts, num_generations, sampling, seed):
            return [Completion([7], [0.0], truncated=True)]

    [[(_, completion)]] = play(Rounds(Brief(), 0, 1), [dialogue([5], [9])])
    assert completion.token_ids == [7]


def test_a_four_method_sampler_is_given_each_uneven_rollout_at_most_twice():
    sampler = Counting()
    play(Rounds(sampler, 0, 8), [dialogue([999] * 51, [1 + n % 49]) for n in range(80)])
    assert sampler.tokens <= 2 * sum(51 + 1 + n % 49 for n in range(80))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("gpt2", {"max_position_embeddings": 64}),  # It has no position past the last.
        ("mistral", {"sliding_window": 3}),
        ("gemma3_text", WINDOWED),
        ("gemma4_text", WINDOWED | SHARED_KEYS),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_later_turns_have_the_policys_logprobs(kit, model_type, overrides):
    model, draw = kit.policy(kit.base(model_type, **overrides)).eval(), random.Random(0)
    rooms = [[draw.randint(1, 8) for _ in range(draw.randint(1, 4))] for _ in range(8)]
    rooms += [[2, 2], [40]]
    prompts = [[5, 6, 7]] * 4 + [[8] * n for n in (1, 2, 9, 14, 54, 3)]
    stream = TransformersRollout(model, max_num_seqs=6).rounds(seed=0, group_size=2)
    played = play(stream, map(dialogue, prompts, rooms, [(3, 4, 5)] * 10))
    for turns, own_rooms in zip(played, rooms, strict=True):
        for (prompt, completion), room in zip(turns, own_rooms, strict=True):
            ids = completion.token_ids
            assert len(ids) <= room and not {3, 4, 5} & set(ids[:-1])
            assert completion.truncated == (ids[-1] not in (3, 4, 5))
            assert len(ids) == room or not completion.truncated
            expected = kit.plain_logprobs(model, prompt, ids).tolist()
            assert completion.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {}), ("gemma3_text", WINDOWED)])
def test_transformers_computes_a_token_about_once(kit, model_type, overrides):
    model, fed = kit.policy(kit.base(model_type, max_position_embeddings=2048, **overrides)), []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))

    def work(rooms):
        fed.clear()
        stream = TransformersRollout(model).rounds(seed=0, group_size=1)
        play(stream, [dialogue([5] * 10, own) for own in rooms])
        return sum(fed)

    assert work([[2] * 50] * 2) <= 10 * work([[2] * 5] * 2)
    uneven = [[3, 20 - n % 20] for n in range(40)]
    assert work(uneven) <= 10 * work(uneven[::10]) * 1.2
