"""Which groups a round takes, whatever their lengths. tests/rollout/vllm runs it on the engine."""

from concurrent.futures import Future
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.episodes.episode import Episode
from fp8lora.episodes.play import Opening
from fp8lora.grpo import GRPOConfig
from fp8lora.grpo.backlog import Backlog, postponed_after, upcoming_places
from fp8lora.rollout import Completion, Sampling
from fp8lora.rollout.driver import Driver, Pause, Turn

LONGEST = 30


class Ticks:
    """Gives each request one token a step, which is the number of the round.

    A prompt's first token says how long its completion is.
    """

    def __init__(self, round_):
        self.round, self.requests, self.sizes = round_, {}, []

    def __len__(self):
        return len(self.requests)

    def add(self, key, prompt, sampling, seed):
        assert len(prompt) - 1 + sampling.max_new_tokens == LONGEST
        self.requests[key] = prompt, []

    def step(self):
        assert self.requests
        self.sizes.append(len(self))
        for _, ids in self.requests.values():
            ids.append(self.round)
        ended = {k: p[0] for k, (p, ids) in self.requests.items() if len(p + ids) > p[0]}
        return {key: self._end(key, truncated=length == LONGEST) for key, length in ended.items()}

    def interrupt(self):
        return {key: self._end(key, truncated=True) for key in list(self.requests)}

    def _end(self, key, truncated):
        ids = self.requests.pop(key)[1]
        return Completion(ids, [-float(token) for token in ids], truncated)


def run(lengths, rounds, size, late, restart_at=None):
    """Each round's groups, and its stream."""

    def script(length):
        return Episode({}, [length], (yield Turn([length], Sampling(LONGEST))))

    def open_group(place):
        return [Opening(script(lengths(place, index))) for index in range(2)]

    backlog, postponed = Backlog(size, 2, late), []
    for round_ in range(rounds):
        if round_ == restart_at:
            backlog.clear()
        count = size * min(late + 1, rounds - round_)
        upcoming = list(islice(upcoming_places(round_ * size, postponed), count))
        groups, _ = backlog.sample(stream := Ticks(round_), upcoming, open_group, round_, seed=0)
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
            for index, episode in enumerate(group.episodes):
                ids, length = episode.completion.token_ids, lengths(group.place, index)
                assert (len(ids), episode.completion.truncated) == (length, length == LONGEST)
                assert episode.completion.logprobs == [-token for token in ids]
                assert ids == sorted(ids)
                assert ids[0] >= round_ - late
                assert episode.stale_tokens == sum(token < round_ for token in ids)
    assert sorted(places) == list(range(rounds * size))


def test_a_slow_group_is_overtaken_until_it_is_due():
    rounds = list(run(lambda place, index: 2 if place else LONGEST, 4, 2, late=2))
    assert [[group.place for group in groups] for groups, _ in rounds[:3]] == [
        [1, 2],
        [3, 4],
        [0, 5],
    ]
    assert set(rounds[0][1].sizes) == {4}


def play_out(scripts, stream):
    with (driver := Driver()).on(stream, seed=0):
        for script in scripts:
            driver.start(script)
        while driver:
            driver.advance()


@pytest.mark.parametrize(("length", "most"), [(LONGEST, 2), (5, 8)])
def test_plays_that_pause_together_go_on_a_few_at_each_step(length, most):
    stream, steps = Ticks(0), []

    def script():
        yield Turn([length], Sampling(LONGEST))
        yield Pause(length)
        steps.append(len(stream.sizes))
        yield Turn([LONGEST], Sampling(LONGEST))

    play_out((script() for _ in range(40)), stream)
    assert steps == [length + number // most for number in range(40)]


def test_a_pause_ends_though_nothing_decodes_and_all_others_wait():
    last_has_begun = Future()

    def script(is_last):
        yield Pause(LONGEST)
        if is_last:
            last_has_begun.set_result(None)
        yield last_has_begun

    play_out((script(number == 8) for number in range(9)), Ticks(0))
    assert last_has_begun.done()


@pytest.mark.parametrize("is_in_rounds", [False, True])
def test_no_pause_outlasts_a_stream_or_splits_a_round(is_in_rounds):
    stream = Ticks(0)
    stream.is_in_rounds = is_in_rounds

    def script():
        yield Pause(LONGEST)

    with (driver := Driver()).on(stream, seed=0):
        plays = [driver.start(script()) for _ in range(9)]
        assert len(driver) == (0 if is_in_rounds else 9)
    assert all(play.has_ended for play in plays)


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
