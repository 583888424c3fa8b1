"""The declared families. Each is declared in one file here, and no other file lists them."""

import importlib
import pkgutil
from typing import Any

from fp8lora.models.family import Family

_modules = [importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)]

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in _modules
    for family in vars(module).values()
    if isinstance(family, Family)
}

# Sibling projections that read one input, and so run as one GEMM.
SHARED_INPUTS = {
    names
    for family in FAMILIES.values()
    if family.layer
    for names in (family.layer.mixer.qkv, getattr(family.layer.feed_forward, "gate_up", ()))
    if len(names) > 1
} | {family.delta_net.qkv_gates for family in FAMILIES.values() if family.delta_net}


def text_family(model: Any) -> Family | None:
    """That of a transformers model's text model, if it is declared."""
    config = model.config
    return FAMILIES.get(config.get_text_config().model_type) or FAMILIES.get(config.model_type)
