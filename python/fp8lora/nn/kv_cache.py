"""The choice of an FP8 cache. It is part of the model, since it changes the logits."""

from typing import Any

from fp8lora.interop.attention import ROUNDS_KEYS
from fp8lora.models import text_family
from fp8lora.nn.decoder import FusedLayer


def kv_cache_of(model: Any) -> str:
    return "fp8" if any(hasattr(module, ROUNDS_KEYS) for module in model.modules()) else "bf16"


def round_keys_and_values(model: Any) -> None:
    family, refusal = text_family(model), f"{type(model).__name__} cannot have kv_cache='fp8'"
    if not (family and family.layer and _is_fused(model)):
        raise ValueError(f"{refusal}: it is not FP8, or not of a fused family. Set it to 'bf16'")
    if family.indexed_attention:
        raise ValueError(f"{refusal}: its attention has an indexer")
    for layer in model.get_decoder().layers:
        if attention := getattr(layer, family.layer.mixer.attribute, None):  # not a delta net
            setattr(attention, ROUNDS_KEYS, True)


def _is_fused(model: Any) -> bool:
    return all(isinstance(layer, FusedLayer) for layer in model.get_decoder().layers)
