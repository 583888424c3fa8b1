"""Whether a model's sequences can share a row, and what keeps them apart there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fp8lora.interop import delta_net, indexed_attention, n_grams
from fp8lora.interop.attention import packed_attention, rotary_by_length
from fp8lora.interop.packed import with_forwards
from fp8lora.models import FAMILIES, text_family
from fp8lora.models.family import modules_of
from fp8lora.ops.delta.reference import CHUNK
from fp8lora.runtime.costly import attentions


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
    for module, part, _ in _needing_forwards(model):
        if "forward" in vars(module) or not family.defines(type(module), part.class_name):
            return f"a {part.attribute} does not run transformers' own {part.class_name}.forward"
    return None


def _needing_forwards(model: Any) -> Iterator[tuple[Any, Any, Callable[..., Any]]]:
    """Modules whose own forward would mix a row's sequences, with their declaration and ours."""
    if family := text_family(model):
        for part, forward in (
            (family.delta_net, delta_net.forward),
            (family.indexed_attention, indexed_attention.forward),
            (family.n_grams, n_grams.forward),
        ):
            yield from ((module, part, forward) for module in modules_of(part, model))


def prefix_token_bytes(model: Any) -> int | None:
    """What a `Prefix` holds for a token. None if the model cannot go on from one."""
    if rotary_by_length(model):
        return None
    keys = sum(m.o_proj.in_features // m.num_key_value_groups for m in attentions(model))
    return 4 * keys * model.dtype.itemsize  # with the values, and the gradients of both


def prefix_unit(model: Any) -> int:
    """A `Prefix` has a multiple of so many tokens: a delta net's state lies between two chunks."""
    family = text_family(model)
    return CHUNK if family and family.delta_net else 1


@contextmanager
def packed(model: Any) -> Iterator[None]:
    """The context for passes over packed rows, and for their backward passes."""
    forwards = {module: forward for module, _, forward in _needing_forwards(model)}
    with packed_attention(model), with_forwards(forwards):
        yield
