"""Tells a multimodal model's text model from its towers: the parts for images and sound."""

from typing import Any


def text_model_name(model: Any) -> str | None:
    """Where a multimodal language model keeps its text model. None for any other model."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "text_config", None) is None or not hasattr(model, "generate"):
        return None
    decoder = model.get_decoder()
    if config.is_encoder_decoder or decoder is model or decoder is model.base_model:
        return None
    return next((name for name, module in model.named_modules() if module is decoder), None)


def towers(model: Any) -> list[str]:
    """Names the outermost modules that are neither the text model nor the head."""
    if (text := text_model_name(model)) is None:
        return []
    head = model.get_output_embeddings()
    path, found = text.split("."), []
    for depth, step in enumerate(path):
        for name, child in model.get_submodule(".".join(path[:depth])).named_children():
            if name != step and head not in child.modules():
                found.append(".".join([*path[:depth], name]))
    return found
