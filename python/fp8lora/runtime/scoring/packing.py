"""Whether a model's sequences can share a row, and what keeps them apart there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fp8lora.interop.attention import packed_attention
from fp8lora.interop.delta_net import packed_delta_nets
from fp8lora.models import FAMILIES, text_family


def why_not_packable(model: Any) -> str | None:
    config, text = model.config, model.config.get_text_config()
    # A multimodal family may hold a text model of its own, or one of any other family.
    for kind in {config.model_type, text.model_type} - {f"{config.model_type}_text"}:
        if kind not in FAMILIES:
            return f"packing is not known to be right for {kind} models"
    family = text_family(model)
    assert family is not None
    if reason := family.obstacle(text):
        return reason
    if text.attention_dropout:
        return "packed attention has no dropout: set the model's attention_dropout to 0"
    if family.delta_net:
        stock = family.delta_net.class_name
        for net in family.delta_nets(model):
            if "forward" in vars(net) or not family.defines(type(net), stock):
                return f"a delta net does not run transformers' own {stock}.forward"
    return None


@contextmanager
def packed(model: Any) -> Iterator[None]:
    """The context for passes over packed rows, and for their backward passes."""
    family = text_family(model)
    with packed_attention(model), packed_delta_nets(family.delta_nets(model) if family else ()):
        yield
