"""The declared families. Each is the `FAMILY` of one file here, and no other file lists them."""

import importlib
import pkgutil

from .family import Family

_modules = [importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)]

FAMILIES: dict[str, Family] = {
    module.FAMILY.model_type: module.FAMILY for module in _modules if hasattr(module, "FAMILY")
}

# Sibling projections that read one input, and so run as one GEMM.
SHARED_INPUTS = {
    names
    for family in FAMILIES.values()
    if family.layer
    for names in (family.layer.mixer.qkv, family.layer.feed_forward.gate_up)
}
