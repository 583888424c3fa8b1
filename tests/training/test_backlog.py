"""Which groups a round takes, whatever their lengths. tests/rollout/vllm runs it on the engine."""

from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.grpo import GRPOConfig
from fp8lora.grpo.backlog import Backlog, postponed_after, upcoming_places
from fp8lora.rollout import Completion, Sampling

LONGEST = 30


class Ticks:
    """Gives each request one token a step, which is the number of the round."""

    def __init__(self, lengths, round_):
        self.lengths, self.round, self.requests, self.sizes = lengths, round_, {}, []

    def __len__(self):
        return len(self.requests)

    def add(self, key, prompt, sampling, seed):
        assert len(prompt) - 1 + sampling.max_new_tokens == LONGEST
        self.requests[key] = self.lengths(*key) - (len(prompt) - 1), []

    def step(self):
        assert self.requests
        self.sizes.append(len(self))
        for _, ids in self.requests.values():
            ids.append(self.round)
        ended = [key for key, (wanted, ids) in self.requests.items() if len(ids) == wanted]
        return {key: self._end(key, truncated=self.lengths(*key) == LONGEST) for key in ended}

    def interrupt(self):
        return {key: self._end(key, truncated=True) for key in list(self.requests)}

    def _end(self, key, truncated):
        ids = self.requests.pop(key)[1]
        return Completion(ids, [-float(token) for token in ids], truncated)


def run(lengths, rounds, size, late, restart_at=None):
    """Each round's groups, and its stream."""
    backlog, postponed = Backlog(size, 2, late, Sampling(LONGEST)), []
    for round_ in range(rounds):
        if round_ == restart_at:
            backlog.groups.clear()
        count = size * min(late + 1, rounds - round_)
        upcoming = {p: [p] for p in islice(upcoming_places(round_ * size, postponed), count)}
        groups = backlog.sample(stream := Ticks(lengths, round_), upcoming, round_, seed=0)
        postponed = postponed_after([group.place for group in groups], round_ * size, postponed)
        yield groups, stream


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([1, 2, 3, 9, LONGEST]), min_size=1, max_size=23),
    *(st.integers(low, high) for low, high in ((1, 7), (1, 4), (0, 3), (0, 9))),
)
def test_every_prompt_is_trained_once_whole_and_in_time(table, rounds, size, late, restart_at):
    def lengths(place, index):
        return table[(2 * place + index) % len(table)]

    places = []
    for round_, (groups, stream) in enumerate(run(lengths, rounds, size, late, restart_at)):
        assert len(groups) == size
        assert max(stream.sizes, default=0) <= 2 * size
        for group in groups:
            places.append(group.place)
            for index, draft in enumerate(group.drafts):
                ids, length = draft.completion.token_ids, lengths(group.place, index)
                assert (len(ids), draft.completion.truncated) == (length, length == LONGEST)
                assert draft.completion.logprobs == [-token for token in ids]
                assert ids == sorted(ids)
                assert ids[0] >= round_ - late
                assert draft.stale_tokens == sum(token < round_ for token in ids)
    assert sorted(places) == list(range(rounds * size))


def test_a_slow_group_is_overtaken_until_it_is_due():
    rounds = list(run(lambda place, index: 2 if place else LONGEST, 4, 2, late=2))
    assert [[group.place for group in groups] for groups, _ in rounds[:3]] == [
        [1, 2],
        [3, 4],
        [0, 5],
    ]
    assert set(rounds[0][1].sizes) == {4}


@pytest.mark.parametrize(
    ("conflict", "cause"),
    [
        ({"vllm_importance_sampling_correction": False}, "to weight stale tokens"),
        ({"num_iterations": 3}, "waits num_iterations = 3 updates"),
    ],
)
def test_settings_that_would_break_the_promise_are_refused(conflict, cause):
    with pytest.raises(ValueError, match=cause):
        GRPOConfig(max_staleness=2, **conflict)


def test_a_sampler_with_no_stream_says_that_it_stays_on_policy(kit, tmp_path, caplog):
    history = kit.grpo(tmp_path, scripted=True, max_staleness=1).train()
    assert caplog.text.count("max_staleness has no effect") == 1
    assert [step["stale/share"] for step in history] == [0, 0]
