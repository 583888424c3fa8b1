"""`fp8lora grpo`."""

import argparse
from contextlib import closing
from typing import Any

import torch

from fp8lora.commands.functions import RewardOptions, ToolOptions
from fp8lora.commands.inputs import DataOptions, ModelOptions, asking, join_run, print_summary
from fp8lora.commands.settings import add_settings, build, given_settings
from fp8lora.data import demo
from fp8lora.grpo import GRPOConfig, GRPOTrainer

SECTIONS = {
    "data": DataOptions,
    "rewards": RewardOptions,
    "tools": ToolOptions,
    "model": ModelOptions,
    "training": GRPOConfig,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, SECTIONS)


def run(args: argparse.Namespace) -> int:
    settings = given_settings(args, SECTIONS)
    data, options = build(DataOptions, settings), build(ModelOptions, settings)
    with_defaults = defaults_for(settings) | settings
    config, tools = build(GRPOConfig, with_defaults), build(ToolOptions, settings)
    if tools.environment_factory and not data.data:
        train_rows, eval_rows = None, data.load_held_out()
    else:
        train_rows, eval_rows = data.load(tools=tools.tools, agent=tools.agent)
    tables = {data.data: train_rows, data.eval_data: eval_rows}
    rewards = build(RewardOptions, settings).load(settings, tables)
    keywords: dict[str, Any] = tools.load() | asking(with_defaults)

    world = join_run(config, data)
    options.refuse_if_hopeless(config, settings)
    model, tokenizer = options.load_policy(config, settings)
    trainer = GRPOTrainer(model, rewards, config, train_rows, eval_rows, tokenizer, **keywords)
    with closing(trainer):
        history = trainer.train(data.resume_from)
    if world.is_main:
        print_summary(history, "reward", trainer.output_dir)
    return 0


def defaults_for(settings: dict[str, Any]) -> dict[str, Any]:
    """The demo's own settings. A CPU gets a shorter run, with a rate to match."""
    group = settings.get("num_generations", GRPOConfig.num_generations)
    if settings.get("data") or settings.get("environment_factory"):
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
        "chat": False,
    }
