"""Any value in any setting becomes one of the declared type, or is refused by name."""

import argparse
import json
import math
from dataclasses import asdict, fields
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import get_args, get_origin

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import SchedulerType

from fp8lora.commands.chat import ChatOptions
from fp8lora.commands.eval import EvalOptions
from fp8lora.commands.functions import RewardOptions, ToolOptions
from fp8lora.commands.inputs import DataOptions, ModelOptions
from fp8lora.commands.settings import add_settings, build, given_settings
from fp8lora.commands.sft import FullOptions
from fp8lora.grpo import GRPOConfig
from fp8lora.guards.options import kinds_of
from fp8lora.sft import SFTConfig, SFTTrainer

SECTIONS = GRPOConfig, SFTConfig, ModelOptions, DataOptions, FullOptions
SECTIONS += ChatOptions, EvalOptions, RewardOptions, ToolOptions
FIELDS = [(section, spec) for section in SECTIONS for spec in fields(section)]
ODD = [
    *(None, True, False, np.True_, 0, -1, 2, 2.0, 2.4, 0.5, math.nan, math.inf, 10**400, 1j),
    *(np.int64(8), np.float32(8), np.float64(0.5), Fraction(1, 2), torch.tensor(2), np.ones(2)),
    *("", "2", b"2", Path("a"), [], [None], (1, 2.5), ["a"], {}, {"a": 1}, print),
]


def is_of(kind, value):
    if get_origin(kind) is list:
        return type(value) is list and all(is_of(*get_args(kind), item) for item in value)
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is (get_origin(kind) or kind)


def check(spec, make):
    try:
        config = make()
    except (TypeError, ValueError) as error:
        assert spec.name in str(error)
    else:
        value = getattr(config, spec.name)
        assert any(is_of(kind, value) for kind in kinds_of(spec)), (spec.name, value)
        json.dumps(asdict(config), allow_nan=False)


@pytest.mark.parametrize("section", SECTIONS)
def test_every_field_with_every_odd_value(section):
    for spec in fields(section):
        for value in ODD:
            check(spec, partial(section, **{spec.name: value}))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(FIELDS), st.floats() | st.integers() | st.sampled_from(ODD[:3]))
def test_python_a_flag_and_yaml_agree(tmp_path_factory, field, value):
    def outcome(make):
        check(spec, make)
        try:
            return make()
        except (TypeError, ValueError):
            return None

    def from_line(*line):
        return build(section, given_settings(parser.parse_args(line), {"": section}))

    section, spec = field
    add_settings(parser := argparse.ArgumentParser(), {"": section})
    (path := tmp_path_factory.getbasetemp() / "run.yaml").write_text(f"{spec.name}: {value}")
    flag = outcome(lambda: from_line(f"--{spec.name}={value}"))
    assert flag == outcome(lambda: from_line(f"--config={path}"))
    if kinds_of(spec)[0] in (int, float) and value is not None:  # Python's may mean a default.
        assert flag == outcome(lambda: section(**{spec.name: value}))


def test_numbers_of_another_type_train_as_the_plain_ones_do(kit, tmp_path):
    plain = {"max_steps": 2, "seed": 3, "num_generations": 4, "top_k": 5, "adam_beta1": 0.0}
    plain |= {"temperature": 2.0, "lr_scheduler_type": "cosine", "max_grad_norm": 0}
    other = {"max_steps": 2.0, "seed": np.int64(3), "num_generations": np.float32(4), "top_k": 5.0}
    other |= {"adam_beta1": 0, "temperature": np.int8(2), "max_grad_norm": None}
    other |= {"lr_scheduler_type": SchedulerType.COSINE}
    for name, options in (("plain", plain), ("other", other)):
        kit.grpo(tmp_path / name, **options).train()
    first, second = tmp_path.glob("*/checkpoint-2/training_state.safetensors")
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("value", [2.4, True, None, math.nan, "2"])
def test_steps_that_are_no_count_are_refused_however_they_are_set(value):
    with pytest.raises(ValueError, match="max_steps must be a whole number"):
        SFTConfig(max_steps=value)
    trl = pytest.importorskip("trl")
    for config in (SFTConfig(), trl.SFTConfig(use_cpu=True)):
        config.max_steps = value
        with pytest.raises(ValueError, match="max_steps must be a whole number"):
            SFTTrainer("absent", config)


@pytest.mark.parametrize(
    "setting",
    [
        *({name: 0} for name in ("top_entropy_quantile", "data_seed", "repetition_penalty")),
        *({name: 0.0} for name in ("delta", "off_policy_mask_threshold", "steps_per_generation")),
        {"generation_kwargs": {"do_sample": False}},
        *({name: 1.5} for name in ("generation_kwargs", "vllm_sampling_params")),
        *({name: "false"} for name in ("trust_remote_code", "model_init_kwargs")),
    ],
    ids=str,
)
def test_zero_and_false_are_named_like_any_other_value(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        GRPOConfig(**setting)


def test_none_is_off_or_the_default_as_in_trl():
    off = "beta", "weight_decay", "warmup_steps", "mask_truncated_completions", "push_to_hub"
    assert GRPOConfig(**dict.fromkeys(off), save_steps=None, stop_strings=None) == GRPOConfig()
    assert GRPOConfig(shuffle_dataset=None).shuffle_dataset is False
    assert SFTConfig(num_train_epochs=None, completion_only_loss=None) == SFTConfig()


def test_a_zero_that_asks_for_nothing_is_taken():
    nothing = {"entropy_coef": 0.0, "label_smoothing_factor": 0, "push_to_hub": False}
    assert GRPOConfig(**nothing, data_seed=None, deepspeed={}) == GRPOConfig()
