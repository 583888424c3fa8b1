"""Chooses what vLLM runs for a model that our planned class does not take."""

import functools
from typing import Any

from peft import PeftModel
from transformers.models.auto import modeling_auto
from vllm import ModelRegistry

from fp8lora.interop.experts import has_fp8_experts
from fp8lora.models import FAMILIES, Family
from fp8lora.rollout.vllm.mirror.decoder import MirroredWeights
from fp8lora.rollout.vllm.mirror.mixture import MixtureWeights
from fp8lora.rollout.vllm.mirror.weights import SharedWeights
from fp8lora.rollout.vllm.support import CannotServe

# Some of vLLM's classes ignore these.
_UNREAD_ROPE_SETTINGS = {"llama_4_scaling_beta", "attention_factor", "mscale"}


def share(model: PeftModel, activations: str) -> SharedWeights:
    """For vLLM's own class where it is known to be right, or nothing else can run the model."""
    config = model.config.get_text_config()
    if any(map(has_fp8_experts, model.modules())):
        return _share_with_experts(model, activations, FAMILIES.get(config.model_type))
    own = None if _would_be_misread(config) else _own_class(config.model_type)
    if own is None or config.model_type not in FAMILIES:
        try:
            return MirroredWeights(model, activations)
        except CannotServe as error:
            if own is None:
                raise CannotServe(
                    f"vLLM has no class of its own for this {config.model_type} model, and {error}"
                ) from error
    # By its usual name alone, vLLM would import the class once more, in a process of its own.
    ModelRegistry.register_model(own.__name__, own)
    return SharedWeights(model, activations, getattr(own, "packed_modules_mapping", {}), own)


def _share_with_experts(model: PeftModel, activations: str, family: Family | None) -> SharedWeights:
    """vLLM's own experts would want the weights in a layout of theirs."""
    if family and family.dense_sibling and (dense := _own_class(family.dense_sibling)):
        if family.dense_sibling == family.model_type:
            dense = _without_experts(dense)
        ModelRegistry.register_model(dense.__name__, dense)
        return MixtureWeights(model, activations, family, dense)
    return MirroredWeights(model, activations)


@functools.cache
def _without_experts(stock: type) -> type:
    """It would refuse a config in which no layer has any."""
    members = {"set_moe_parameters": lambda model: None, "num_moe_layers": 0}
    return type(f"Dense{stock.__name__}", (stock,), members)


def _would_be_misread(config: Any) -> bool:
    settings = config.to_dict()
    rope = settings.get("rope_parameters") or {}
    ropes = [rope, *(part for part in rope.values() if isinstance(part, dict))]
    # vLLM gives short sequences too the frequencies of long ones.
    return "per_layer_config" in settings or any(
        _UNREAD_ROPE_SETTINGS & part.keys() or part.get("rope_type") in ("dynamic", "longrope")
        for part in ropes
    )


def _own_class(model_type: str) -> Any:
    """vLLM's text-only class for the model, or None."""
    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if name not in ModelRegistry.models:
        return None
    found = ModelRegistry.models[name].load_model_cls()
    return None if ".models.transformers" in found.__module__ else found
