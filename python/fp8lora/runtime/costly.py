"""Results that save a replay more time than as many bytes of anything else in a layer.

One is attention's output for a long sequence. The other is an MLP's update that is then normed, as
in Gemma and OLMo: only for that does a replay need its activation and its last GEMM.
"""

from typing import Any

from fp8lora.models import text_family

KEYS = 4096  # from which a sequence is long


def attentions(model: Any) -> list[Any]:
    return [m for m in model.get_decoder().modules() if hasattr(m, "num_key_value_groups")]


def token_bytes(model: Any, most_keys: int) -> int:
    """Of those results, in all of a model's layers."""
    family = text_family(model)
    if family is None or family.layer is None or family.has_streams:  # Those replay it all.
        return 0
    hidden, layers = model.get_input_embeddings().weight.shape[1], model.get_decoder().layers
    width = hidden * len(layers) if getattr(family.layer.feed_forward, "norm_after", None) else 0
    if most_keys >= KEYS:
        width += sum(module.o_proj.in_features for module in attentions(model))
    return width * model.dtype.itemsize
