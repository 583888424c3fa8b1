"""`fp8lora sft`."""

import argparse
from dataclasses import dataclass, fields
from typing import Any

import torch

import fp8lora
from fp8lora.commands.inputs import DataOptions, ModelOptions, asking, join_run, print_summary
from fp8lora.commands.settings import add_settings, build, given_settings
from fp8lora.float8 import RECIPES
from fp8lora.guards.options import Options, option
from fp8lora.sft import SFTConfig, SFTTrainer

_FROZEN_BASE_ONLY = {spec.name for spec in fields(ModelOptions)} - {"model", "tokenizer", "dtype"}
_DEMO = {"max_steps": 20, "per_device_train_batch_size": 16, "eval_steps": 10, "chat": False}


@dataclass(kw_only=True)
class FullOptions(Options):
    full_finetuning: bool = option(False, "train every weight, with no adapter")
    fp8_recipe: str = option(
        "tensorwise",
        "torchao's recipe for their matmuls; off: no FP8",
        choices=(*RECIPES, "off"),
        switch={True: "tensorwise", False: "off"},
    )
    fp8_filter_fqns: list[str] = option(
        ["lm_head"], "layers whose names hold these stay as they are"
    )
    fp8_emulate: bool = option(False, "emulate the FP8 matmuls, for a CPU or an older GPU")


SECTIONS = {
    "data": DataOptions,
    "model": ModelOptions,
    "full fine-tuning": FullOptions,
    "training": SFTConfig,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, SECTIONS)


def run(args: argparse.Namespace) -> int:
    settings = given_settings(args, SECTIONS)
    data, full = build(DataOptions, settings), build(FullOptions, settings)
    defaults = defaults_for(settings)
    options = build(ModelOptions, defaults | settings)
    config = build(SFTConfig, defaults | settings)
    options.fsdp = config.fsdp
    train_rows, eval_rows = data.load()
    if not any(row.keys() & {"text", "messages", "completion"} for row in train_rows):
        raise ValueError(  # The trainer would say so too, but only once the model is loaded.
            f"a row needs 'text', 'messages', or 'prompt' and 'completion', and {data.data} has "
            f"{list(train_rows[0])}. Use --rename-columns NAME=completion"
        )

    world = join_run(config, data)
    options.refuse_if_hopeless(config, settings)
    if full.full_finetuning:
        tokenizer, model = options.load_tokenizer(), _trainable_model(options, full)
    else:
        model, tokenizer = options.load_policy(config, settings)
    trainer = SFTTrainer(
        model, config, train_rows, eval_rows, tokenizer, **asking(defaults | settings)
    )
    history = trainer.train(data.resume_from)
    if world.is_main:
        print_summary(history, "loss", trainer.output_dir)
    return 0


def defaults_for(settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses settings that do not go with the kind of training."""
    is_full = settings.get("full_finetuning")
    for name in settings:
        if is_full and name in _FROZEN_BASE_ONLY:
            raise ValueError(f"{name} is for a frozen base, and full_finetuning trains all of it")
        if not is_full and name.startswith("fp8_"):
            raise ValueError(f"{name} needs full_finetuning")
    defaults: dict[str, Any] = {} if settings.get("data") else _DEMO
    return defaults | ({"load_in_fp8": "off", "learning_rate": 2e-5} if is_full else {})


def _trainable_model(options: ModelOptions, full: FullOptions) -> Any:
    if full.fp8_recipe != "off" and not (full.fp8_emulate or torch.cuda.is_available()):
        raise ValueError("FP8 matmuls need a GPU: add --fp8-emulate, or use --fp8-recipe off")
    model = options.load_base().requires_grad_()
    if full.fp8_recipe == "off":
        return model
    recipe = fp8lora.FP8Config(
        recipe_name=full.fp8_recipe, filter_fqns=full.fp8_filter_fqns, emulate=full.fp8_emulate
    )
    return fp8lora.apply_fp8_to_model(model, config=recipe)
