"""Reward functions written for TRL work unchanged, and faulty ones are named."""

import asyncio
import functools
import math

import numpy as np
import pytest
import torch

from fp8lora.data import demo
from fp8lora.grpo import RewardError, accuracy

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
    assert (batch.metrics["effort"], batch.samples(2)[1]["note"]) == (3, "b")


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
        (lambda **k: [1, 2], "2 rewards for 4 completions"),
        (lambda **k: 1.0, "1.0, not a list"),
        (lambda **k: [0, 0, "1", 0], r"'1' for rows\[1\]"),
        (lambda **k: [math.inf] * 4, r"inf for rows\[0\]"),
    ],
)
def test_a_faulty_reward_is_named(kit, tmp_path, reward, message):
    with pytest.raises(RewardError, match=message):
        score(kit, tmp_path, reward)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 is 7.", "7", 1),
        ("7 is wrong, it is 17", 7, 0),
        ("That makes $1,250.00", "1250", 1),
        ("10-3", "3", 1),
        ("it is -3", "3", 0),
        ("it is \N{MINUS SIGN}3", "-3", 1),
        ("\\boxed{12}, after 3 tries", "First 6, then 6.\n#### 12", 1),
        ("\\boxed{\\frac{1}{2}}", "\\frac{1}{2}", 1),
        ("<think>Rome?</think> <answer> paris. </answer>", "Paris", 1),
        ("Cafe\N{COMBINING ACUTE ACCENT}", "café", 1),
        ("Paris or Rome", "Paris", 0),
        ([{"role": "assistant", "content": "0"}], 0, 1),
        ("0.00001", 1e-5, 1),
        ("anything", "", None),
    ],
)
def test_accuracy(completion, answer, reward):
    assert accuracy([completion], [answer]) == [reward]


def test_the_demos_answers_are_right_and_its_held_out_rows_are_new():
    def numbers(row):
        return frozenset(
            int(word.strip(",?")) for word in row["prompt"].split() if word[0].isdigit()
        )

    train, held_out = demo.demo_rows()
    assert all(int(row["answer"]) == max(numbers(row)) for row in train + held_out)
    assert not set(map(numbers, train)) & set(map(numbers, held_out))
    assert demo.accuracy([" surely 63!", " 15, 63", " 630", ""], ["63"] * 4) == [1, 0, 0, 0]
