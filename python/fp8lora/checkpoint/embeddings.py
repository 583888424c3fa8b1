"""Embeddings that are not the base's, and so travel with the adapter, where PEFT keeps them too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from fp8lora.checkpoint.origin import origin_of, vocab_size
from fp8lora.checkpoint.source import CheckpointError


def own_embeddings(model: Any) -> list[str]:
    """Names a PEFT model's frozen embedding and head tensors, if they were resized or replaced."""
    base = model.get_base_model()
    origin = origin_of(base)
    if origin.vocab_size in (None, vocab_size(base)) and not origin.has_adapters_embeddings:
        return []
    layers = filter(None, (base.get_input_embeddings(), base.get_output_embeddings()))
    weights = {weight for layer in layers for weight in layer.parameters()}
    return [
        name
        for name, weight in model.named_parameters()
        if weight in weights and model.peft_config.keys().isdisjoint(name.split("."))
    ]


def make_room_for_embeddings(base: Any, tensors: Mapping[str, Tensor], adapter: str) -> None:
    """Resizes the base to the vocabulary of the embeddings among an adapter's `tensors`, if any."""
    layers = filter(None, (base.get_input_embeddings(), base.get_output_embeddings()))
    names = {module: name for name, module in base.named_modules()}
    rows: dict[Tensor, int | None] = {}  # by weight, since tied layers need only one
    for layer in layers:
        rows.setdefault(layer.weight, None)
        for key, tensor in tensors.items():
            is_inside = key.startswith(f"base_model.model.{names[layer]}.")
            if is_inside and key.endswith(".weight") and tensor.ndim == 2 and ".lora_" not in key:
                rows[layer.weight] = len(tensor)
    sizes = set(rows.values())
    if sizes == {None}:
        return
    base.fp8lora_origin = replace(origin_of(base), has_adapters_embeddings=True)
    if all(size in (None, len(weight)) for weight, size in rows.items()):
        return
    if len(sizes) > 1:
        raise CheckpointError(
            f"{adapter} has another vocabulary than the base's {vocab_size(base)} tokens, but does "
            "not hold both the embeddings and the head for it"
        )
    base.resize_token_embeddings(sizes.pop(), mean_resizing=False)
