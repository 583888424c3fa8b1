"""Which models, adapters and vLLM releases the sampler serves. Nothing here imports vLLM."""

import importlib.metadata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft import PeftModel, PeftType
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.tensor import DTensor

from fp8lora.interop.experts import has_fp8_experts, holds_experts, why_not_fused
from fp8lora.interop.lora import why_not_packable
from fp8lora.models import FAMILIES
from fp8lora.models.multimodal import towers

TESTED_VERSIONS = ("0.26.0", "0.35.0")


class CannotServe(RuntimeError):
    """Starting the sampler showed that vLLM does not compute this model."""


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def warn_if_untested(version: str) -> None:
    if version.partition("+")[0] not in TESTED_VERSIONS:
        warnings.warn(
            f"fp8lora is tested with vLLM {' and '.join(TESTED_VERSIONS)}, not {version}. "
            "The sampler is checked against the trainer at start-up.",
            stacklevel=3,
        )


def why_unusable(model: nn.Module) -> str | None:
    """Why vLLM cannot sample from exactly this policy, as far as is known without starting it."""
    if not isinstance(model, PeftModel):
        return f"the model is a {type(model).__name__}, not a PeftModel: call get_peft_model first"
    checks = _why_not_model, _why_not_adapter, _why_not_tensors, _why_not_platform
    return next(filter(None, (check(model) for check in checks)), None)


def _of_text(model: PeftModel, named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Leaves out a multimodal model's towers, which text does not pass through."""
    unused = tuple(f"base_model.model.{name}." for name in towers(model.get_base_model()))
    return ((name, part) for name, part in named if not f"{name}.".startswith(unused))


def _why_not_model(model: PeftModel) -> str | None:
    config = model.config.get_text_config()
    if type(model.get_base_model()).__module__.startswith("transformers_modules."):
        return "it has modelling code of its own"
    for name, module in _of_text(model, model.named_modules()):
        if has_fp8_experts(module):
            if reason := why_not_fused(module):
                return f"it has experts, and {reason}"
        elif holds_experts(name, module):
            return "it has experts that are not FP8, whose weights vLLM cannot share"
    family = FAMILIES.get(config.model_type)
    return family.obstacle(config) if family else None


def _why_not_tensors(model: PeftModel) -> str | None:
    embeddings = model.get_input_embeddings().weight
    # An undeclared family may keep its routers in fp32. The start-up check judges those.
    has_one_dtype = model.config.get_text_config().model_type in FAMILIES
    for name, parameter in _of_text(model, model.named_parameters()):
        if isinstance(parameter, DTensor):
            return f"{name} is sharded, and the sampler needs every weight whole"
        if parameter.device != embeddings.device:
            return f"{name} is on {parameter.device}, and the embeddings on {embeddings.device}"
        if has_one_dtype and parameter.dtype != embeddings.dtype and ".lora_" not in name:
            return f"{name} is {parameter.dtype}, and the embeddings are {embeddings.dtype}"
    return None


def _why_not_adapter(model: PeftModel) -> str | None:
    for name in model.active_adapters:
        config = model.peft_config[name]
        if config.peft_type != PeftType.LORA:
            return f"adapter {name!r} is {config.peft_type.value}, not LoRA"
        if config.layer_replication:
            return f"adapter {name!r} uses layer_replication"
    for name, module in _of_text(model, model.named_modules()):
        if isinstance(module, AuxiliaryTrainingWrapper):
            return f"{name} is trained directly (modules_to_save or trainable_token_indices)"
        if isinstance(module, LoraLinear):
            if reason := why_not_packable(module):
                return f"{name}: {reason}"
        elif isinstance(module, ParamWrapper):
            if isinstance(module.get_base_layer(), nn.Linear | nn.Embedding):
                return f"{name} has its adapter by target_parameters, and not by target_modules"
        elif isinstance(module, BaseTunerLayer):
            return f"{name} has an adapter, and is not a linear layer"
    for name, parameter in _of_text(model, model.named_parameters()):
        if parameter.requires_grad and ".lora_" not in name:
            return f"{name} is trainable, and only LoRA matrices are published"
    return None


def _why_not_platform(model: PeftModel) -> str | None:
    version = installed_version()
    if version is None:
        return "vLLM is not installed (it comes with fp8lora's `vllm` extra)"
    embeddings = model.get_input_embeddings().weight
    platform = "cpu" if "cpu" in version else "cuda"
    if embeddings.device.type != platform:
        return f"the model is on {embeddings.device}, and vLLM {version} is built for {platform}"
    if platform == "cuda" and embeddings.dtype == torch.float32:
        return "the model is float32, and vLLM's GPU attention needs bfloat16 or float16"
    return None
