"""Puts a text model back into the multimodal checkpoint that it was loaded from."""

import json
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from fp8lora.checkpoint.architecture import stored_names
from fp8lora.checkpoint.origin import origin_of
from fp8lora.checkpoint.reader import Checkpoint
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.tensor import FP8Tensor


class Published:
    """The parts of a checkpoint that its text class does not load: towers, and draft layers."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._stored = stored_names(model, checkpoint.names)
        self._own = {self._stored.get(name) for name in model.state_dict()}
        # Llama 4's text class drops a prefix that transformers does not put back.
        prefix = f"{model.base_model_prefix}."
        has_prefix = all(name.startswith(prefix) for name in self._own if name)
        self._prefix = prefix if has_prefix and prefix != "model." else ""

    @classmethod
    def of(cls, model: Any) -> "Published | None":
        """None if the model is all of its checkpoint, or the rest can no longer be had."""
        origin = origin_of(model)
        if origin.multimodal_folder is None:
            return None
        try:
            return cls(model, Checkpoint(Source(origin.multimodal_folder), origin.variant))
        except CheckpointError as error:
            warnings.warn(
                f"writing the text model alone, as a {type(model).__name__}, since the rest of "
                f"{origin.model} cannot be read: {error}",
                stacklevel=3,
            )
            return None

    def complete(
        self, text: Iterator[tuple[str, Tensor]], dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        """The text model's tensors, and then the others."""
        written = set()
        for name, tensor in text:
            written.add(self._prefix + name)
            yield self._prefix + name, tensor
        for name in self._others(written):
            tensor = self._checkpoint.read(name)
            self._checkpoint.shards.release()
            if isinstance(tensor, FP8Tensor):
                tensor = tensor.dequantize(dtype)
            yield name, tensor.to(dtype) if tensor.is_floating_point() else tensor

    def _others(self, written: Collection[str]) -> list[str]:
        return [n for n in self._checkpoint.names if n not in written and n not in self._own]

    def config(self, text: Any) -> dict[str, Any]:
        """The published `config.json`, around the text model's config as it is now."""
        section = json.loads(text.to_json_string())
        section.pop("architectures", None)
        config = {k: v for k, v in self._checkpoint.config.items() if k != "torch_dtype"}
        shared = {"dtype": section["dtype"], "tie_word_embeddings": text.tie_word_embeddings}
        return config | shared | {"text_config": section}
