"""Which models, adapters and vLLM releases the sampler serves. Nothing here imports vLLM."""

import importlib.metadata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from peft import PeftModel, PeftType
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.tensor import DTensor

from fp8lora.guards.device import host_tables
from fp8lora.interop.experts import has_fp8_experts, holds_experts, why_not_fused
from fp8lora.interop.lora import why_not_packable
from fp8lora.models import FAMILIES
from fp8lora.models.multimodal import towers
from fp8lora.parallel.ranks import ranks_of
from fp8lora.rollout.vllm.planned.exactness import why_not_planned
from fp8lora.runtime.scoring.logits import Head, is_pending, lazy_head

RELEASES = SpecifierSet("==0.36.0")  # that the tests have run on; the `vllm` extra says the same


class CannotServe(RuntimeError):
    """Starting the sampler showed that vLLM does not compute this model."""


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


@contextmanager
def blaming_other_releases() -> Iterator[None]:
    """The context for a start. vLLM's interfaces change, so another release fails in many ways."""
    version = str(installed_version())
    if RELEASES.contains(version, prereleases=True):
        yield
        return
    advice = (
        f"fp8lora needs vllm{RELEASES}, and {version} is installed. Run: pip install "
        f"'vllm{RELEASES}'"
    )
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CannotServe(f"vLLM did not start ({cause}). {advice}") from error
    warnings.warn(f"The sampler passed its start-up check, but {advice}", stacklevel=4)


def head_of(model: Any) -> Head:
    """What a transformers model does after its decoder, if a class of ours can do the same."""
    states: list[torch.Tensor] = []
    token_ids = torch.arange(2, device=model.device)[None]  # One may be padding, all zeros.
    watching = model.get_decoder().register_forward_hook(lambda _, __, out: states.append(out[0]))
    with watching, lazy_head(model), torch.no_grad():
        logits = model(input_ids=token_ids, use_cache=False).logits
    if not is_pending(logits):
        raise CannotServe("it does more to its logits than scale or cap them")
    if not all(torch.equal(state.to(logits.hidden.dtype), logits.hidden) for state in states):
        raise CannotServe("it changes its decoder's output before the head")
    return logits.head


def why_unusable(model: nn.Module, device: torch.device | None = None) -> str | None:
    """Why vLLM cannot sample from exactly this policy, as far as is known without starting it.

    `device` is where it will run, if it is not there yet.
    """
    if not isinstance(model, PeftModel):
        return f"the model is a {type(model).__name__}, not a PeftModel: call get_peft_model first"
    checks = _why_not_model, _why_not_adapter, _why_not_tensors
    reason = next(filter(None, (check(model) for check in checks)), None)
    return reason or _why_not_platform(model, device)


def why_not_mirrored(base: Any) -> str | None:
    """Why a transformers model's own decoder cannot run on vLLM's attention."""
    decoder, kinds = base.get_decoder(), getattr(base.config.get_text_config(), "layer_types", None)
    if decoder is base or not decoder.is_backend_compatible():
        return f"{type(base).__name__} does not let its attention be replaced"
    if set(kinds or ()) - {"full_attention", "sliding_attention"}:
        return "not all of its layers are full or sliding-window attention"
    return None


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
    is_indexed = family and family.indexed_attention
    if (is_indexed or ranks_of(model)) and (reason := why_not_planned(model.get_base_model())):
        need = "attention with an indexer" if is_indexed else "a tensor_parallel_size"
        return f"only our own model class takes {need}, and {reason}"
    return family.obstacle(config) if family else None


def _why_not_tensors(model: PeftModel) -> str | None:
    embeddings = model.get_input_embeddings().weight
    # An undeclared family may keep its routers in fp32. The start-up check judges those.
    has_one_dtype = model.config.get_text_config().model_type in FAMILIES
    on_host = {table.weight for table in host_tables(model.get_base_model())}
    for name, parameter in _of_text(model, model.named_parameters()):
        if isinstance(parameter, DTensor):
            return f"{name} is sharded, and the sampler needs every weight whole"
        if parameter.device != embeddings.device and parameter not in on_host:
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


def _why_not_platform(model: PeftModel, device: torch.device | None) -> str | None:
    version = installed_version()
    if version is None:
        return "vLLM is not installed (it comes with fp8lora's `vllm` extra)"
    embeddings = model.get_input_embeddings().weight
    platform = "cpu" if "cpu" in version else "cuda"
    if (device := device or embeddings.device).type != platform:
        return f"the model is on {device}, and vLLM {version} is built for {platform}"
    if platform == "cuda" and embeddings.dtype == torch.float32:
        return "the model is float32, and vLLM's GPU attention needs bfloat16 or float16"
    return None
