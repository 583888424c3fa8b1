"""Groups that are scored as they end: `dynamic_sampling` and `overlap_rewards`."""

import asyncio
import threading
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.episodes.episode import Episode
from fp8lora.episodes.play import Opening
from fp8lora.grpo import RewardError
from fp8lora.grpo.backlog import Backlog, postponed_after, upcoming_places
from fp8lora.rollout import Completion, Sampling
from fp8lora.rollout.driver import Turn
from fp8lora.rollout.rounds import Rounds
from fp8lora.user_code.runner import Runner

ROWS = [{"prompt": f"what is {n}?", "n": n} for n in range(40)]


class Ticks:
    """A request takes as many steps as its prompt's one token says."""

    def __init__(self, on_step=lambda: None):
        self.left, self.on_step = {}, on_step

    def __len__(self):
        return len(self.left)

    def add(self, key, prompt, sampling, seed):
        self.left[key] = prompt[0]

    def step(self):
        self.on_step()
        ended = [key for key, left in self.left.items() if left == 1]
        self.left = {key: left - 1 for key, left in self.left.items() if left > 1}
        return dict.fromkeys(ended, Completion([7], [0.0], truncated=False))

    def interrupt(self):
        keys, self.left = self.left, {}
        return dict.fromkeys(keys, Completion([], [], truncated=True))


def opener(length_of):
    def script(place):
        return Episode({"place": place}, [], (yield Turn([length_of(place)], Sampling(9))))

    return lambda place: [Opening(script(place)) for _ in range(2)]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 9]), st.booleans()), min_size=1, max_size=17),
    *(st.integers(low, high) for low, high in ((1, 6), (1, 4), (0, 2), (1, 5), (0, 7))),
)
def test_every_place_is_used_once_and_a_flat_one_only_for_want_of_others(
    table, rounds, size, late, spare, restart_at
):
    def is_flat(place):
        return table[place % len(table)][1]

    def judge(episodes):
        yield from ()
        return SimpleNamespace(is_flat=is_flat(episodes[0].row["place"]))

    backlog, used, postponed = Backlog(size, 2, late, judge, spare), [], []
    open_group = opener(lambda place: table[place % len(table)][0])
    for round_ in range(rounds):
        if round_ == restart_at:
            backlog.clear()
        count = size * min(late + 1, rounds - round_) + spare
        upcoming = list(islice(upcoming_places(len(used), postponed), count))
        taken, replaced = backlog.sample(Ticks(), upcoming, open_group, round_, seed=0)
        useful = [place for place in upcoming if not is_flat(place)]
        assert len(taken) == size and all(is_flat(group.place) for group in replaced)
        assert sum(not is_flat(group.place) for group in taken) == min(size, len(useful))
        assert all(round_ - group.first_round <= late for group in taken)
        if not late:
            assert [group.place for group in taken][: len(useful)] == useful[:size]
        places = [group.place for group in taken + replaced]
        postponed = postponed_after(places, len(used), postponed)
        used += places
    assert sorted(used) == list(range(len(used)))


def test_others_decode_while_a_group_is_scored():
    is_judging, has_decoded = threading.Event(), threading.Event()

    def judge(episodes):
        is_judging.set()
        yield (job := Runner(has_thread=True).start("judge", lambda: has_decoded.wait(30)))
        return job.result()

    stream = Ticks(on_step=lambda: is_judging.is_set() and has_decoded.set())
    taken, _ = Backlog(2, 2, judge=judge).sample(stream, [0, 1], opener([1, 5].__getitem__), 0, 0)
    assert [group.scoring.result for group in taken] == [True, True]


def dynamic_run(kit, folder, seen, resume=None, **options):
    def reward(n, completion_ids):
        """Only every third row has anything to teach."""
        seen.append(n[0])
        return kit.mean_token(completion_ids) if n[0] % 3 == 0 else [1.0, None, 1.0, 1.0]

    options = {"per_device_train_batch_size": 8, "shuffle_dataset": False} | options
    return kit.grpo(folder, None, reward, rows=ROWS, dynamic_sampling=True, **options).train(resume)


@pytest.mark.parametrize("options", [{}, {"overlap_rewards": True, "num_iterations": 2}])
def test_flat_groups_are_replaced_and_a_resumed_run_skips_and_repeats_no_row(
    kit, tmp_path, options
):
    whole, parts, per_batch = [], [], options.get("num_iterations", 1)
    history = dynamic_run(kit, tmp_path / "whole", whole, max_steps=3 * per_batch, **options)
    assert whole == list(range(16))
    shares = [step["dynamic_sampling/replaced_ratio"] for step in history[::per_batch]]
    assert shares == pytest.approx([2 / 4, 4 / 6, 4 / 6])
    assert all(step["frac_reward_zero_std"] == 0 and step["reward"] > 0.55 for step in history)

    dynamic_run(kit, tmp_path / "parts", parts, max_steps=per_batch, **options)
    dynamic_run(kit, tmp_path / "parts", parts, True, max_steps=3 * per_batch, **options)
    adapters = {
        (tmp_path / f / "adapter_model.safetensors").read_bytes() for f in ("whole", "parts")
    }
    assert parts == whole and len(adapters) == 1


def test_at_the_limit_a_step_takes_flat_groups(kit, tmp_path):
    options = {"dynamic_sampling_limit": 2, "per_device_train_batch_size": 16, "max_steps": 1}
    [step] = dynamic_run(kit, tmp_path, seen := [], **options)
    assert seen == list(range(8))
    assert (step["frac_reward_zero_std"], step["dynamic_sampling/replaced_ratio"]) == (0.25, 0.5)


def test_overlapping_changes_no_result(kit, tmp_path):
    calls = []

    def reward(completion_ids, log_metric, log_extra):
        calls.append((len(completion_ids), threading.current_thread()))
        log_metric("calls", 1)
        log_extra("length", map(len, completion_ids))
        return kit.mean_token(completion_ids)

    def run(folder, **options):
        history = kit.grpo(tmp_path / folder, None, reward, **options).train()
        figures = [{k: v for k, v in step.items() if "time/" not in k} for step in history]
        return figures, (tmp_path / folder / "completions.jsonl").read_text()

    assert run("plain") == run("early", overlap_rewards=True)
    [(size, thread)] = set(calls[2:])
    assert size == 4 and thread is not threading.main_thread()


def test_a_group_that_was_scored_before_an_update_is_stale_after_it(kit, clock, tmp_path):
    def reward(completion_ids):
        clock.wait_until(lambda: trainer.rollout.calls.count("generate") == 2)  # The next step's.
        return kit.mean_token(completion_ids)

    options = {"overlap_rewards": True, "max_staleness": 1, "per_device_train_batch_size": 4}
    trainer = kit.grpo(tmp_path, None, reward, scripted=True, **options)
    trainer.rollout.stream = lambda: nullcontext(Rounds(trainer.rollout, 0, 4))
    first, second = trainer.train()
    assert (first["stale/share"], second["stale/share"], second["logprob_gap"]) == (0, 1, 0)


def test_an_async_judge_takes_all_the_groups_at_once(kit, tmp_path):
    barrier = asyncio.Barrier(4)

    async def reward(completion_ids):
        await barrier.wait()
        return kit.mean_token(completion_ids)

    [step] = kit.grpo(
        tmp_path, None, reward, overlap_rewards=True, reward_timeout=30, max_steps=1
    ).train()
    assert step["grad_norm"] > 0


def test_reward_timeout_counts_a_call_and_not_its_wait(kit, clock, tmp_path):
    def generate(work):
        def reward(completion_ids):
            work()
            return kit.mean_token(completion_ids)

        options = {"overlap_rewards": True, "reward_timeout": 0.7, "scripted": True}
        return kit.grpo(tmp_path, None, reward, **options).generate()

    assert len(generate(lambda: clock.spend(0.5)).verdicts) == 4
    with pytest.raises(RewardError, match="gave no result within reward_timeout"):
        generate(lambda: clock.hang(1))
