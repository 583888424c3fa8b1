import math
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.grpo import group_advantages

NAN = math.nan
SCALINGS = ["group", "batch", "none"]


@pytest.mark.parametrize("scale", SCALINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("size", [3, 6, 7, 8])
def test_equal_rewards_give_exactly_zero(scale, dtype, size):
    rewards = torch.tensor([0.7] * size + [0.1] * size, dtype=dtype)
    assert group_advantages(rewards, size, scale).count_nonzero() == 0


def test_a_missing_reward_is_left_out_of_its_group():
    rewards = torch.tensor([1, NAN, 0, 2, *[NAN] * 4, NAN, 5, NAN, NAN])
    expected = torch.tensor([0, 0, -1, 1, *[0] * 8]) / 1.0001
    torch.testing.assert_close(group_advantages(rewards, 4), expected)


def test_batch_scaling_keeps_group_means():
    deviation = statistics.stdev([0, 2, 10, 14]) + 1e-4
    expected = torch.tensor([-1, 1, -2, 2]) / deviation
    torch.testing.assert_close(group_advantages([0, 2, 10, 14], 2, "batch"), expected)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e3, 1e3) | st.just(NAN), min_size=2, max_size=9))
def test_a_group_matches_the_statistics_module(rewards):
    present = [reward for reward in rewards if not math.isnan(reward)]
    mean = statistics.mean(present) if present else 0
    deviation = statistics.stdev(present) if len(present) > 1 else 0
    expected = [0 if math.isnan(r) else (r - mean) / (deviation + 1e-4) for r in rewards]
    assert group_advantages(rewards, len(rewards)).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3], 2), "multiple of num_generations"),
        (([[1, 2]], 2), "1-D"),
        (([1, math.inf], 2), r"rewards\[1\] is inf,"),
        (([-1e308, 1], 2), r"rewards\[0\] is -1e\+308, and must be within"),
        (([1, 2], 2, "std"), "scale_rewards"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        group_advantages(*arguments)
