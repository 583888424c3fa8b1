"""Describes the public surface. Run on a release, it prints the record that later ones keep to."""

import argparse
import importlib
import inspect
import json

import peft
import torch
import transformers

import fp8lora

MODULES = [
    "",
    ".checkpoint",
    ".data",
    ".float8",
    ".grpo",
    ".nn",
    ".rollout",
    ".rollout.vllm",
    ".sft",
]
COMMANDS = ["chat", "doctor", "eval", "export", "grpo", "quantize", "sft"]
# Members that one module calls on another, and that no page documents.
INTERNAL = {"check_beside", "sampled_logprobs", "saves_checkpoints", "scheduler", "stream"}


def parameters(function):
    """`[name, kind, default]` for each. A default that is no plain value is only marked."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in found]


def signatures():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"fp8lora{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_call = inspect.isfunction(value) or inspect.isclass(value)
            is_error = inspect.isclass(value) and issubclass(value, BaseException)
            found[path] = parameters(value) if is_call and not is_error else []
            for member in dir(value) if inspect.isclass(value) else ():
                method = inspect.getattr_static(value, member)
                method = getattr(method, "__func__", getattr(method, "fget", method))
                is_ours = str(getattr(method, "__module__", "")).startswith("fp8lora")
                is_public = not member.startswith("_") and member not in INTERNAL
                if is_ours and is_public and inspect.isfunction(method):
                    found[f"{path}.{member}"] = parameters(method)
    return found


def schemas():
    names = [
        n.removeprefix("fp8lora::")
        for n in torch._C._dispatch_get_all_op_names()
        if n.startswith("fp8lora::") and not n.startswith("fp8lora::_")
    ]
    return {name: str(getattr(torch.ops.fp8lora, name).default._schema) for name in sorted(names)}


def flags():
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"fp8lora.commands.{command}").add_arguments(parser)
        found[command] = sorted(parser._option_string_actions)
    return found


def state_dict_keys():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    found = {}
    for model_type in ("llama", "qwen2", "qwen3"):
        config = transformers.AutoConfig.for_model(model_type, **sizes, **heads)
        base = fp8lora.quantize_model(transformers.AutoModelForCausalLM.from_config(config))
        model = fp8lora.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
        found[model_type] = list(model.state_dict())
    return found


if __name__ == "__main__":
    parts = (signatures, schemas, flags, state_dict_keys)
    print(json.dumps({part.__name__: part() for part in parts}, indent=1))
