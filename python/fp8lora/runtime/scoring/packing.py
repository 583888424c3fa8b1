"""Whether a model's sequences can share a row, and what keeps them apart there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fp8lora.interop.attention import packed_attention, rotary_by_length
from fp8lora.interop.delta_net import packed_delta_nets
from fp8lora.models import FAMILIES, text_family
from fp8lora.ops.delta.reference import CHUNK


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


def _attentions(model: Any) -> list[Any]:
    return [m for m in model.get_decoder().modules() if hasattr(m, "num_key_value_groups")]


def attended_token_bytes(model: Any) -> int:
    """Of attention's output, in all the layers of a model that can be packed."""
    return sum(module.o_proj.in_features for module in _attentions(model)) * model.dtype.itemsize


def prefix_token_bytes(model: Any) -> int | None:
    """What a `Prefix` holds for a token. None if the model cannot go on from one."""
    if rotary_by_length(model):
        return None
    keys = sum(m.o_proj.in_features // m.num_key_value_groups for m in _attentions(model))
    return 4 * keys * model.dtype.itemsize  # with the values, and the gradients of both


def prefix_unit(model: Any) -> int:
    """A `Prefix` has a multiple of so many tokens: a delta net's state lies between two chunks."""
    family = text_family(model)
    return CHUNK if family and family.delta_net else 1


@contextmanager
def packed(model: Any) -> Iterator[None]:
    """The context for passes over packed rows, and for their backward passes."""
    family = text_family(model)
    with packed_attention(model), packed_delta_nets(family.delta_nets(model) if family else ()):
        yield
