"""Reward functions written for TRL work unchanged, and faulty ones are named."""

import asyncio
import contextlib
import functools
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from fp8lora.data import demo
from fp8lora.grpo import RewardError, accuracy
from fp8lora.rewards.functions import RewardFunctions

CHAT = [{"role": "user", "content": "what is 2?"}]
ROWS = [{"prompt": CHAT, "answer": "2"}, {"prompt": "say 3", "level": 7}]


def score(kit, folder, reward, **settings):
    trainer = kit.grpo(folder, reward=reward, rows=ROWS, num_generations=2, **settings)
    batch = trainer.generate(ROWS)
    trainer.score(batch)
    return batch


def test_the_calling_convention(kit, tmp_path):
    seen = {}

    def spy(prompts, completions, log_metric, log_extra, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions)
        log_metric("effort", 3)
        log_extra("note", ["a", "b", "c", "d"])
        return [0, 1, 2, 3]

    batch = score(kit, tmp_path, spy)
    texts = kit.tokenizer().batch_decode(seen["completion_ids"], skip_special_tokens=True)
    assert seen["prompts"] == [CHAT, CHAT, "say 3", "say 3"]
    assert seen["completions"][1:3] == [[{"role": "assistant", "content": texts[1]}], texts[2]]
    assert (seen["answer"], seen["level"]) == (["2", "2", None, None], [None, None, 7, 7])
    assert seen["trainer_state"].global_step == 0
    assert (batch.metrics["effort"], batch.scored[1].sample()["note"]) == (3, "b")


def test_weights_missing_rewards_and_kinds_of_function(kit, tmp_path):
    async def remote(completions, **kwargs):
        await asyncio.sleep(0)
        return [1, None, None, 4]

    def scaled(completions, factor):
        return np.array([1, 2, np.nan, 0]) * factor

    functions = [remote, functools.partial(scaled, factor=10), lambda: torch.full((4,), math.nan)]
    batch = score(kit, tmp_path, functions, reward_weights=[2, 0.5, 1])
    assert batch.rewards.total == pytest.approx([7, 10, math.nan, 8], nan_ok=True)
    assert batch.advantages[2:] == [0, 0]
    assert batch.metrics["reward"] == pytest.approx(25 / 3)
    assert batch.metrics["rewards/remote/mean"] == 2.5


async def failing_later(**kwargs):
    raise TimeoutError("judge is down")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda **k: 1 / 0, r"<lambda> raised ZeroDivisionError(?s:.*)rows\[0\]; rows\[1\]"),
        (lambda solution, **k: solution, r"'solution'(?s:.*)keywords \['answer', 'level'"),
        (failing_later, "failing_later raised TimeoutError: judge is down"),
        (lambda **k: (1 / 0 for _ in "a"), "raised ZeroDivisionError"),
        (lambda log_extra: log_extra("a", [{(1,): 2}]), "raised TypeError"),
        (lambda **k: [1, 2], "2 rewards for 4 completions"),
        (lambda **k: 1.0, "1.0, not a list"),
        (lambda **k: [0, 0, "1", 0], r"'1' for rows\[1\]"),
        (lambda **k: [math.inf] * 4, r"inf for rows\[0\]"),
    ],
)
def test_a_faulty_reward_is_named(kit, tmp_path, reward, message):
    with pytest.raises(RewardError, match=message):
        score(kit, tmp_path, reward)


def test_a_reward_cannot_change_the_run(kit, tmp_path, monkeypatch):
    def vandal(prompts, completions, completion_ids, extra, trainer_state, log_metric, log_extra):
        rewards = kit.mean_token(completion_ids)
        for values in (*completion_ids, *prompts, *completions, *extra):
            values.clear()
        trainer_state.global_step += 5
        for name in own_metrics:
            log_metric(name, -7)
        log_extra("step", [99] * len(rewards))
        log_extra("note", [math.nan] * len(rewards))
        os.chdir(tmp_path / "elsewhere")
        return rewards

    def run(folder, reward):
        rows = [{"prompt": list(CHAT), "extra": [1]}]
        functions = [reward, lambda extra, completion_ids: [len(e) for e in extra]]
        trainer = kit.grpo(folder, None, functions, rows=rows, eval_rows=rows, beta=0.1)
        history = trainer.train()
        assert rows == [{"prompt": CHAT, "extra": [1]}]
        return history, kit.read_lines(tmp_path / folder / "completions.jsonl"), trainer.model

    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    vandal.__name__ = kit.mean_token.__name__
    clean_history, clean_samples, clean_model = run("clean", kit.mean_token)
    own_metrics = set(clean_history[0])
    history, samples, model = run("vandalized", vandal)

    torch.testing.assert_close(kit.trainable(model), kit.trainable(clean_model), atol=0, rtol=0)
    for metrics, clean in zip(history, clean_history, strict=True):
        assert all(metrics[f"logged/{name}"] == -7 for name in own_metrics)
        assert all(metrics[name] == clean[name] for name in clean if "time/" not in name)
    assert samples == [sample | {"logged/step": 99, "note": None} for sample in clean_samples]


def stuck(**kwargs):
    while True:
        with contextlib.suppress(Exception):
            threading.Event().wait(30)


async def stuck_later(**kwargs):
    await asyncio.Event().wait()


@pytest.mark.parametrize("reward", [stuck, stuck_later])
@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_reward_that_hangs_times_out(kit, tmp_path, reward, on_main_thread):
    run = functools.partial(score, kit, tmp_path, reward, reward_timeout=0.05)
    message = f"{reward.__name__} gave no result within reward_timeout"
    with pytest.raises(RewardError, match=message), ThreadPoolExecutor() as pool:
        run() if on_main_thread else pool.submit(run).result()


def test_a_timed_reward_may_still_use_signals(kit, tmp_path):
    def with_alarm(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # Main thread only.
        return [1] * len(completions)

    assert score(kit, tmp_path, with_alarm, reward_timeout=600).rewards.total == [1] * 4


def test_a_slow_reward_is_named_while_it_runs(kit, clock, tmp_path, caplog):
    def dawdle(completions):
        clock.spend(61)
        clock.wait_until(lambda: "dawdle has been running for 60 s" in caplog.text)
        return [1] * len(completions)

    assert score(kit, tmp_path, dawdle).rewards.total == [1] * 4


def test_a_rewards_identity_follows_its_code_and_settings():
    def identity(function):
        return RewardFunctions(function, None).identity

    def longer_than(limit):
        return lambda completions: [len(c) > limit and c in {"a", "b"} for c in completions]

    same = [longer_than(3), lambda: 0, functools.partial(accuracy, a=object()), mock.Mock()]
    other = [longer_than(4), lambda: 1, functools.partial(accuracy, a=2)]
    assert len({identity(function)[0] for function in same + other}) == 7
    assert identity(same[0]) == identity(longer_than(3))
    assert identity(same[2]) == identity(functools.partial(accuracy, a=object()))


def test_the_demos_answers_are_right_and_its_held_out_rows_are_new():
    def numbers(row):
        return frozenset(
            int(word.strip(",?")) for word in row["prompt"].split() if word[0].isdigit()
        )

    train, held_out = demo.demo_rows()
    assert all(int(row["answer"]) == max(numbers(row)) for row in train + held_out)
    assert not set(map(numbers, train)) & set(map(numbers, held_out))
    assert demo.accuracy([" surely 63!", " 15, 63", " 630", ""], ["63"] * 4) == [1, 0, 0, 0]
