"""`fp8lora grpo`."""

import argparse
import importlib
import importlib.util
import sys
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fp8lora.commands.inputs import DataOptions, ModelOptions, print_summary, training_process
from fp8lora.commands.settings import add_settings, build, given_settings
from fp8lora.data import demo
from fp8lora.grpo import GRPOConfig, GRPOTrainer, accuracy
from fp8lora.grpo.rewards import RewardFunc
from fp8lora.training.config import option


@dataclass(kw_only=True)
class RewardOptions:
    reward_funcs: list[str] = option(
        ["accuracy"], "accuracy (against the answer column), FILE.py:FUNCTION or MODULE:FUNCTION"
    )
    reward_models: list[str] = option(
        [], "sequence classifiers, as folders or Hub names; alone, they replace accuracy"
    )


_SECTIONS = {
    "data": DataOptions,
    "rewards": RewardOptions,
    "model": ModelOptions,
    "training": GRPOConfig,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, _SECTIONS)


def run(args: argparse.Namespace) -> int:
    settings = given_settings(args, _SECTIONS)
    data, options = build(DataOptions, settings), build(ModelOptions, settings)
    config = build(GRPOConfig, _defaults(settings) | settings)
    train_rows, eval_rows = data.load()
    chosen = build(RewardOptions, settings)
    names = [] if chosen.reward_models and "reward_funcs" not in settings else chosen.reward_funcs
    built_in = accuracy if data.data else demo.accuracy
    rewards = [built_in if name == "accuracy" else _load_reward(name) for name in names]
    for path, rows in ((data.data, train_rows), (data.eval_data, eval_rows)):
        if accuracy in rewards and rows and not any("answer" in row for row in rows):
            raise ValueError(
                f"the accuracy reward needs an 'answer' column, and {path} has {list(rows[0])}. "
                "Use --rename-columns NAME=answer, or your own --reward-funcs FILE.py:FUNCTION"
            )

    with training_process(config, data) as world:
        model, tokenizer = options.load_policy(config, settings)
        with closing(
            GRPOTrainer(
                model, [*rewards, *chosen.reward_models], config, train_rows, eval_rows, tokenizer
            )
        ) as trainer:
            history = trainer.train(data.resume_from)
        if world.is_main:
            print_summary(history, "reward", trainer.output_dir)
    return 0


def _defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """The demo's own settings. A CPU gets a shorter run, with a rate to match."""
    group = settings.get("num_generations", GRPOConfig.num_generations)
    if settings.get("data"):
        return {"per_device_train_batch_size": group}
    prompts, steps, rate = (16, 40, 1e-4) if torch.cuda.is_available() else (8, 10, 3e-4)
    return {
        "per_device_train_batch_size": prompts * group,
        "max_steps": -1 if "num_train_epochs" in settings else steps,
        "max_completion_length": demo.ANSWER_TOKENS,
        "learning_rate": rate,
        "eval_steps": 5,
        "save_steps": 5,
        "gradient_checkpointing": False,
    }


def _load_reward(name: str) -> RewardFunc:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ValueError(f"a reward is accuracy, FILE.py:FUNCTION or MODULE:FUNCTION, not {name!r}")
    is_file = source.endswith(".py")
    module = _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    if not callable(function := getattr(module, attribute, None)):
        raise ValueError(f"{source} has no function named {attribute!r}")
    return function


@cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"fp8lora_rewards_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise FileNotFoundError(f"there is no reward file {path}")
    sys.path.append(str(path.parent))  # It may import its neighbours, as a script would.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
