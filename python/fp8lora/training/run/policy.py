"""Saves what is trained, with all that it takes to load it again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fp8lora.checkpoint.adapter import WEIGHT_FILE
from fp8lora.checkpoint.embeddings import own_embeddings
from fp8lora.checkpoint.record import record_of
from fp8lora.guards.disk import move_files
from fp8lora.models.adapter_names import PEFT_PREFIX, was_loaded_as_text, with_both_names
from fp8lora.models.targets import untrained_parts
from fp8lora.rollout.drafting.store import save_drafter
from fp8lora.training.model import language_model
from fp8lora.training.run.checkpoints import scratch_folder
from fp8lora.training.sharding import is_sharded, shard_like, whole
from fp8lora.training.world import World

Writer = Callable[[Path], None]


class PolicyFiles:
    """Make it before the model is sharded, while its FP8 weights can still be told apart."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.record = record_of(language_model(model))
        self.is_adapter = isinstance(model, PeftModel)
        self._embeddings = own_embeddings(model) if self.is_adapter else []
        # A stored run may have adapters in these, which were never trained.
        self.idle = tuple(f"{PEFT_PREFIX}{p}." for p in untrained_parts(language_model(model)))

    def writer(self, *, whole_model: bool) -> Writer:
        """Gathers what is to be saved, which takes every rank. Any one of them can then write it.

        An adapter is always written. A model that has none is written only with `whole_model`.
        """
        if not (self.is_adapter or whole_model):
            return self._write_tokenizer
        weights = dict(self._model.named_parameters())
        embeddings = {name: whole(weights[name].detach()).cpu() for name in self._embeddings}
        options: dict[str, Any] = {}
        if any(map(is_sharded, weights.values())):
            options["state_dict"] = {
                name: whole(weight.detach()).cpu()
                for name, weight in weights.items()
                if not self.is_adapter or weight.requires_grad or "lora_" in name
            }
        if self.is_adapter:
            # The default asks the Hub whether the base model's vocabulary has changed.
            options["save_embedding_layers"] = False

        def write(folder: Path) -> None:
            self._model.save_pretrained(str(folder), **options)
            self._write_tokenizer(folder)
            for adapter in self._adapter_folders(folder):
                self._complete(adapter, embeddings)
                if adapter != folder:
                    self._write_tokenizer(adapter)

        return write

    def write_drafter(self, folder: Path) -> None:
        save_drafter(language_model(self._model), folder)

    def save_result(self, folder: Path, world: World) -> None:
        """Every rank must call it."""
        write = self.writer(whole_model=True)
        if world.is_main:
            with scratch_folder(folder) as scratch:
                write(scratch)
                self.write_drafter(scratch)
                if (folder / "README.md").exists():  # The user's own, perhaps.
                    (scratch / "README.md").unlink(missing_ok=True)
                move_files(scratch, folder)

    @torch.no_grad()
    def restore_embeddings(self, checkpoint: Path) -> None:
        """A script that resizes the embeddings draws other rows each time that it starts."""
        if not self._embeddings:
            return
        path = self._adapter_folders(checkpoint)[0] / WEIGHT_FILE
        with safe_open(path, framework="pt") as file:
            stored = set(file.keys())  # Format version 1 has none.
            for name in (name for name in self._embeddings if name in stored):
                weight, value = self._model.get_parameter(name), file.get_tensor(name)
                if value.shape != weight.shape:
                    raise ValueError(
                        f"{checkpoint} is of another vocabulary: {name} is {list(value.shape)} "
                        f"there, and {list(weight.shape)} here"
                    )
                weight.copy_(shard_like(weight, value))

    def _adapter_folders(self, folder: Path) -> list[Path]:
        """PEFT puts an adapter with a name of its own in a folder of that name."""
        names = self._model.peft_config if self.is_adapter else ()
        return [folder if name == "default" else folder / name for name in names]

    def _complete(self, adapter: Path, embeddings: dict[str, Tensor]) -> None:
        self.record.write(adapter)
        if embeddings:
            if was_loaded_as_text(base := language_model(self._model)):
                embeddings = with_both_names(base, embeddings)
            stored = {name: t.clone() for name, t in load_file(adapter / WEIGHT_FILE).items()}
            save_file(stored | embeddings, adapter / WEIGHT_FILE, metadata={"format": "pt"})

    def _write_tokenizer(self, folder: Path) -> None:
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)
