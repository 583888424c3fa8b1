"""Where a model in memory came from."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8lora.checkpoint.source import CheckpointError, Source


@dataclass(frozen=True)
class Origin:
    """`from_pretrained` leaves one on the model, as `fp8lora_origin`."""

    model: str  # a Hub name or an absolute path; empty for a model made in memory
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    vocab_size: int | None = None  # as stored, if that is known
    is_stored_as_fp8: bool = False
    # What an adapter brought along, in place of the base's own.
    has_adapters_embeddings: bool = False
    tokenizer: Any = None
    adapter_folder: Path | None = None  # which may also hold a drafter
    # The checkpoint's folder, if it may hold more than the model: towers, or draft layers.
    larger_checkpoint: str | None = None


def location(name_or_path: str | os.PathLike[str]) -> str:
    """A name that means the same from any working directory."""
    name = os.path.expanduser(name_or_path)
    return os.path.abspath(name) if os.path.isdir(name) else name


def vocab_size(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def is_text_of(config: dict[str, Any], model: Any) -> bool:
    """Whether the model is only the text model of a checkpoint with this `config.json`."""
    is_whole = model.config.model_type == config.get("model_type")
    return bool(config.get("text_config")) and not (
        is_whole or hasattr(model.config, "text_config")
    )


def origin_of(model: Any) -> Origin:
    """For a model that transformers loaded, as much as the files at hand can tell."""
    if hasattr(model, "fp8lora_origin"):
        return model.fp8lora_origin
    name, config, folder = model.name_or_path or "", {}, None
    with suppress(CheckpointError):  # it was made in memory, or its directory is gone
        source = Source(name, local_files_only=True)
        config = source.read_json("config.json") or {}
        if source.find("model.safetensors") or source.find("model.safetensors.index.json"):
            folder = source.folder
    text = config.get("text_config") or config
    return Origin(location(name), vocab_size=text.get("vocab_size"), larger_checkpoint=folder)
