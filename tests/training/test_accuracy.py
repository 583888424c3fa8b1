"""The built-in reward pays for the right answer, and for nothing else."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.data import DataError
from fp8lora.grpo import GRPOConfig, GRPOTrainer, accuracy
from fp8lora.rewards.math_judge import MathJudge
from fp8lora.rollout import Completion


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
        ("<answer>it is 7</answer>", "7", 1),
        ("**7** km/h, costing $5 or $7.", "7", 1),
        ("\\boxed{0.0000002}", 1e-7, 0),
        ("\\boxed{\\text{Paris}}", "Paris", 1),
        ("\\boxed{silent}", "listen", 0),
        ("\\boxed{2018}", "2024-01-05", 0),
        ("\\boxed{11 Apollo}", "Apollo 11", 0),
        ("#### **18**", "18", 1),
        ("\\boxed{10-3}", "3", 0),
        ("#### Paris", "paris", 1),
        ("#### 12\nThat took 3 steps.", "12", 1),
        ("#### Step 1: add\nThe answer is 7.", "7", 1),
        ("#### Step 7: add\nThe answer is 1.", "7", 0),
        ("<think>it may be 42", "42", 0),
        ("<think>it may be \\boxed{42}</think>It is 41.", "42", 0),
    ],
)
def test_plain_answers(completion, answer, reward):
    assert accuracy([completion], [answer]) == [reward]


@pytest.mark.parametrize(
    "completion",
    [
        *(r"\boxed{\frac{1}{2}}", r"\boxed{3\sqrt{2}}", r"\boxed{x^2}", r"\boxed{2\pi}"),
        *(r"\boxed{1, 2}", r"\boxed{x > 2}", r"\boxed{\frac{1}{2} cups}", r"\boxed{\frac{1}{2"),
        *(
            r"So it is $\frac{1}{2}$.",
            r"We get \(x + 2\)",
            "The answer is 1/2.",
            "<answer>x^2</answer>",
        ),
        *(r"The answer is 3\sqrt{2}", "#### 1 / 2", "about .2", "it is 1e2", r"2, no: \boxed{}"),
    ],
)
def test_a_2_inside_an_expression_is_not_2(completion):
    assert accuracy([completion], ["2"]) == [0]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        (r"so \boxed{\frac{\sqrt{5}}{3}}", r"\frac{\sqrt{5}}{3}"),
        (r"\boxed{\dfrac{1}{2}}", r"\frac{1}{2}"),
        (r"\boxed{10{,}000}", "10000"),
        (r"\boxed{10\,000}", 10000),
        (r"\boxed{0.5}", r"$\frac{1}{2}$"),
        (r"\boxed{\frac{4}{2}}", "2"),
        (r"\boxed{x = 7}", "7"),
        (r"\boxed{\text{The answer is }7}", "7"),
        (r"\boxed{\frac{a}{b}}", "a/b"),
        (r"\boxed{7 \text{ apples}}", "7"),
        (r"\boxed{\$1,250}", "1250"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{1 + x^2}", r"Expand it: \boxed{x^2+1}."),
        (r"\boxed{(1,2)}", r"\left(1, 2\right)"),
        (r"The answer is $2\sqrt{2}$.", r"\sqrt{8}"),
        ("The answer is x^2 + 1.", "1+x^2"),
        ("The answer is 0.75", "3/4"),
        ("So 2^3 = 8", "8"),
        ("about 2.5e3", "2500"),
    ],
)
def test_equal_mathematics_is_right(completion, answer):
    assert accuracy([completion], [answer]) == [1]


def test_mathematics_is_judged_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        rewards = pool.map(lambda n: accuracy([rf"\boxed{{\frac{{{n}}}{{3}}}}"], [5]), (14, 15))
    assert list(rewards) == [[0], [1]]


def test_an_expression_that_takes_too_long_is_wrong_and_the_next_is_judged(caplog):
    with closing(MathJudge(seconds=1)) as judge:
        assert not judge.are_equal("2", "9^{9^{9^{9}}} + x")
        assert "counts as wrong" in caplog.text
        assert judge.are_equal("2", "2")


@pytest.mark.parametrize(
    "answer",
    [
        {"style": "rule", "ground_truth": "42"},
        {"ground_truth": ["42"]},
        '{"style": "rule", "ground_truth": "42"}',
        "['42']",
        '["42"]',
        ["42"],
        np.array([42]),
        np.float32(42),
    ],
    ids=repr,
)
def test_a_wrapped_answer_is_used(answer):
    assert accuracy(["it is 42", "it is 41"], [answer] * 2) == [1, 0]


@pytest.mark.parametrize(
    "answer", [math.nan, math.inf, ["1", "2"], [], {"value": 1}, r"\boxed{}"], ids=repr
)
@pytest.mark.parametrize("dataset", ["train_dataset", "eval_dataset"])
def test_an_answer_that_cannot_be_used_is_refused_before_step_1(kit, tmp_path, answer, dataset):
    good = [{"prompt": "a", "answer": "1"}]
    bad = [*good, {"prompt": "b", "answer": answer}]
    rows, eval_rows = (bad, good) if dataset == "train_dataset" else (good, bad)
    with pytest.raises(DataError, match=rf"{dataset}\[1\]: .*cannot use the answer"):
        kit.grpo(tmp_path, reward=accuracy, rows=rows, eval_rows=eval_rows)


def test_missing_and_unlikely_answers_are_named(kit, tmp_path, caplog):
    with pytest.raises(DataError, match="needs an 'answer' column"):
        kit.grpo(tmp_path, reward=accuracy, rows=[{"prompt": "a", "solution": "1"}])
    rows = [{"prompt": "a", "answer": answer} for answer in ("1", None, "first we add " * 20)]
    kit.grpo(tmp_path, reward=accuracy, rows=rows)
    assert "no reward. The first is train_dataset[1]" in caplog.text
    assert "word for word. The first is in train_dataset[2]" in caplog.text


@pytest.mark.parametrize("prompt", ["what?<think>\n", "what?"])
def test_thoughts_that_were_cut_off_earn_nothing(kit, tmp_path, prompt):
    """Here the text shows no tag: the prompt has it, or it is a special token."""
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    opening = "" if "<think>" in prompt else "<think>"
    ids = [tokenizer.encode(opening + text) for text in ("it may be 42", "41?</think>42")]

    class Rollout:
        def generate(self, *unused):
            return [Completion(tokens, [0.0] * len(tokens), True) for tokens in ids]

        def release(self):
            pass

    config = GRPOConfig(output_dir=tmp_path, num_generations=2, per_device_train_batch_size=2)
    rows = [{"prompt": prompt, "answer": "42"}]
    trainer = GRPOTrainer(kit.policy(), accuracy, config, rows, None, tokenizer, rollout=Rollout())
    trainer.score(batch := trainer.generate())
    assert batch.rewards.total == [0, 1]


junk = st.lists(st.sampled_from([*"{}$\\ \n.,-/^=1x", "\\boxed{", "####", "<answer>"])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(before=junk, value=st.integers(-(10**6), 10**6))
def test_a_last_box_decides_whatever_comes_before(before, value):
    completion = f"{before} \\boxed{{{value:,}}}"
    assert accuracy([completion] * 2, [value, value + 1]) == [1, 0]
    assert accuracy([before], ["987654321"]) == [0]
