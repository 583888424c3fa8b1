"""Puts a model back into its checkpoint, beside the tensors that its class does not load."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fp8lora.checkpoint.architecture import unloaded_names
from fp8lora.checkpoint.origin import is_text_of, origin_of
from fp8lora.checkpoint.reader import Checkpoint
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.tensor import FP8Tensor

_LAYER = re.compile(r"(.*?\.layers)\.\d+\.")


class Published:
    """The rest of a checkpoint: towers that a text class lacks, draft layers, and the like."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.is_multimodal = is_text_of(checkpoint.config, model)
        unloaded = unloaded_names(model, checkpoint.names)
        loaded = set(checkpoint.names).difference(unloaded)
        # A decoder layer that the model lacks was taken out. Draft layers are numbered after those.
        depth = (checkpoint.config.get("text_config") or checkpoint.config).get("num_hidden_layers")
        kept = {match[0]: match[1] for match in map(_LAYER.match, loaded) if match}
        removed = {f"{at}.{i}." for at in set(kept.values()) for i in range(depth or 0)} - set(kept)
        self._others = [name for name in unloaded if not name.startswith(tuple(removed))]
        # Llama 4's text class drops a prefix that transformers does not put back.
        prefix = f"{model.base_model_prefix}."
        has_prefix = self.is_multimodal and all(name.startswith(prefix) for name in loaded)
        self._prefix = prefix if has_prefix and prefix != "model." else ""

    @classmethod
    def of(cls, model: Any) -> "Published | None":
        """None if the model is all of its checkpoint, or the rest can no longer be had."""
        origin = origin_of(model)
        if origin.larger_checkpoint is None:
            return None
        try:
            return cls(model, Checkpoint(Source(origin.larger_checkpoint), origin.variant))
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
        """The model's tensors, and then the others."""
        written = set()
        for name, tensor in text:
            written.add(self._prefix + name)
            yield self._prefix + name, tensor
        for name in (name for name in self._others if name not in written):
            tensor = self._checkpoint.read(name)
            self._checkpoint.shards.release()
            if isinstance(tensor, FP8Tensor):
                tensor = tensor.dequantize(dtype)
            is_matrix = tensor.is_floating_point() and tensor.dim() > 1  # A bias may need its fp32.
            yield name, tensor.to(dtype) if is_matrix else tensor

    def config(self, text: Any) -> dict[str, Any]:
        """The published `config.json`, around the text model's config as it is now."""
        section = json.loads(text.to_json_string())
        section.pop("architectures", None)
        config = {k: v for k, v in self._checkpoint.config.items() if k != "torch_dtype"}
        shared = {"dtype": section["dtype"], "tie_word_embeddings": text.tie_word_embeddings}
        return config | shared | {"text_config": section}
