"""The one loader of adapters, behind `from_adapter`, `--adapter` and `fp8lora export`."""

import copy
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from fp8lora.checkpoint.embeddings import make_room_for_embeddings
from fp8lora.checkpoint.load import from_pretrained
from fp8lora.checkpoint.origin import location, origin_of
from fp8lora.checkpoint.record import RECORD_FILE, add_end_tokens, left_out, read_record
from fp8lora.checkpoint.shards import open_tensors
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.guards.checksums import CHECKSUM_FILE, verify_checksums
from fp8lora.guards.terminal import printable
from fp8lora.interop.lora_checks import check_lora_config
from fp8lora.models import adapter_names
from fp8lora.models.published_adapters import save_with_published_names
from fp8lora.nn.convert import fuse

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILE = "adapter_model.safetensors"

_ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")


def from_adapter(
    folder: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    is_trainable: bool = False,
    **kwargs: Any,
) -> peft.PeftModel:
    """Loads the base as it was during training, and the adapter on it, fused.

    Args:
        folder: a run's output folder, one of its checkpoints, or any PEFT adapter or its Hub name.
        model: the base, if it is not where the folder says.
        kwargs: for `from_pretrained`. One that differs from the record wins, with a warning.
    """
    adapter = Adapter(folder, **{name: kwargs[name] for name in _ACCESS_OPTIONS if name in kwargs})
    return adapter.load(model, is_trainable=is_trainable, **kwargs)


class Adapter:
    """Opening one checks its files, before any base is loaded.

    Attributes:
        base_options: what the folder says of its base: `model`, and `from_pretrained`'s arguments.
    """

    def __init__(self, folder: str | os.PathLike[str], **access: Any) -> None:
        self._source = source = Source(folder, **access)
        self._access = access
        settings, weights = source.read_json(CONFIG_FILE), source.find(WEIGHT_FILE)
        if settings is None or weights is None:  # PEFT would go on to unpickle adapter_model.bin
            inside = max(
                Path(source.name).glob(f"*/{WEIGHT_FILE}"), key=os.path.getmtime, default=None
            )
            advice = f". There is an adapter in {inside.parent}" if inside else ""
            raise CheckpointError(f"{folder} lacks {CONFIG_FILE} or {WEIGHT_FILE}{advice}")
        self._weights = weights
        open_tensors(weights)
        if Path(source.name, CHECKSUM_FILE).is_file():
            verify_checksums(weights.parent, only=WEIGHT_FILE)
        try:
            self._config = peft.PeftConfig.from_peft_type(**settings)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"the {CONFIG_FILE} of {folder} is unusable: {error!r}") from None
        if self._config.is_prompt_learning:
            raise CheckpointError(f"{folder} is a learned prompt, which is not supported: use LoRA")
        self.record = read_record(source)
        self.base_options = self._read_base_options()

    def _read_base_options(self) -> dict[str, Any]:
        named = {"model": self._config.base_model_name_or_path, "revision": self._config.revision}
        options = {name: value for name, value in named.items() if value}
        if self.record is not None:
            options |= self.record.base_options()
            # The base and the run may have moved together, keeping PEFT's relative name true.
            is_gone = os.path.isabs(self.record.model) and not os.path.isdir(self.record.model)
            if is_gone and os.path.isdir(named["model"] or ""):
                options["model"] = named["model"]
        return options

    def load(
        self, model: str | os.PathLike[str] | None, *, is_trainable: bool = False, **given: Any
    ) -> peft.PeftModel:
        options = self.resolve(given | {"model": model})
        if "load_in_fp8" not in options:
            _warn(
                f"{self._source.name} has no {RECORD_FILE} to say how its base was loaded, so the "
                "base gets the default scaling. Set load_in_fp8 to what it was trained with"
            )
        if getattr(self._config, "use_dora", False):  # It starts from whole weights.
            options.pop("fsdp", None)
        base = from_pretrained(options.pop("model"), **options)
        if self.record is not None:
            add_end_tokens(base, self.record.eos_token_id)
            base.fp8lora_prompting = self.record.prompting
            if given.get("skip") is not None and left_out(base) != self.record.skip:
                self._warn_of_change("skip", given["skip"], self.record.skip)
        if self._source.find("tokenizer_config.json"):  # training may have changed the base's
            tokenizer = self._tokenizer(bool(given.get("trust_remote_code")))
            base.fp8lora_origin = replace(origin_of(base), tokenizer=tokenizer)
        base.fp8lora_origin = replace(origin_of(base), adapter_folder=self._weights.parent)
        return self._attach(base, is_trainable)

    def config_for(self, base: Any) -> Any:
        """A trainable copy of its config, under the base's names."""
        config = copy.deepcopy(self._config)
        config.inference_mode = False
        config.base_model_name_or_path = config.revision = None  # PEFT takes this base's
        stored = open_tensors(self._weights).keys()
        vars(config).update(adapter_names.settings_to_load(base, config, stored))
        return config

    def resolve(self, given: dict[str, Any]) -> dict[str, Any]:
        """The base, as `model`, and `from_pretrained`'s arguments for it."""
        dtype = {"dtype": given.get("torch_dtype") or given.get("dtype"), "torch_dtype": None}
        given = {name: value for name, value in (given | dtype).items() if value is not None}
        recorded = dict(self.base_options)
        for name, value in given.items():
            was = recorded.get(name)
            is_compared = self.record is not None and was is not None and name != "skip"
            if is_compared and _normal(name, value) != _normal(name, was):
                self._warn_of_change(name, value, was)
        if "model" not in given:
            if "model" not in recorded:
                raise CheckpointError(f"{self._source.name} names no base model: give one as model")
            if os.path.isabs(recorded["model"]) and not os.path.isdir(recorded["model"]):
                raise CheckpointError(
                    f"the base of {self._source.name} is no longer in {recorded['model']}: say "
                    "where it is, with --model (model=)"
                )
        elif location(given["model"]) != location(recorded.get("model", "")):
            for name in ("revision", "subfolder", "variant"):  # of the other model
                recorded.pop(name, None)
        return recorded | given

    def _warn_of_change(self, name: str, value: Any, was: Any) -> None:
        _warn(f"using {name} = {value!r}, though {self._source.name} was trained with {was!r:.300}")

    def _tokenizer(self, trust_remote_code: bool) -> Any:
        name = self._source.name
        try:
            return AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, mistral_format=False, **self._access
            )
        except Exception as error:  # a damaged file raises whatever its parser does
            raise CheckpointError(f"the tokenizer in {name} does not load: {error}") from error

    def _attach(self, base: Any, is_trainable: bool) -> peft.PeftModel:
        """Refuses an adapter that fits only in part, which PEFT loads with at most a warning."""
        name, config = self._source.name, self.config_for(base)
        config.inference_mode = not is_trainable
        tensors = self._tensors_for(base)
        check_lora_config(base, config)
        for key, tensor in tensors.items():
            if not tensor.float().isfinite().all():
                raise CheckpointError(f"{key} in {name} holds a value that is not finite")
        make_room_for_embeddings(base, tensors, name)
        try:
            adapted = peft.get_peft_model(base, config)
            result = peft.set_peft_model_state_dict(adapted, tensors)
            recovered = _load_misnamed(adapted, tensors, result.missing_keys)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(line.strip() for line in str(error).splitlines()[:2])
            raise CheckpointError(f"{name} does not load on this model: {reason}") from error
        # PEFT stores a second copy of the embeddings that are in `modules_to_save`.
        strays = [key for key in result.unexpected_keys if ".modules_to_save." not in key]
        if len(strays) > len(recovered):
            raise CheckpointError(
                f"{name} was made for another model: {len(strays)} of its tensors match no layer, "
                f"such as {min(strays)}"
            )
        own = {key for key, _ in adapted.named_parameters() if ".default." in f"{key}."}
        if missing := own.intersection(result.missing_keys) - recovered:
            raise CheckpointError(f"{name} was made for another model: it lacks {min(missing)}")
        save_with_published_names(adapted)
        fuse(adapted)
        return adapted if is_trainable else adapted.eval()

    def _tensors_for(self, base: Any) -> dict[str, Tensor]:
        """Under the base's names."""
        stored = load_file(self._weights)
        absent = adapter_names.tower_keys(base, stored)
        if trained := [key for key in absent if ".lora_A." not in key and stored[key].any()]:
            _warn(
                f"{self._source.name} also adapts a part that {type(base).__name__} lacks, as in "
                f"{min(trained)}. That changes no text, and is left out of whatever is saved"
            )
        renamed = getattr(base, "_checkpoint_conversion_mapping", None)
        tensors = peft.load_peft_weights(str(self._weights.parent), "cpu", key_mapping=renamed)
        return {key: tensor for key, tensor in tensors.items() if key not in absent}


def _load_misnamed(adapted: Any, tensors: dict[str, Tensor], missing: list[str]) -> set[str]:
    """PEFT renames an adapter as if it were a checkpoint, which spoils some names that fit."""
    stored = {key: key.replace(".default.", ".") for key in missing if ".lora_" in key}
    found = {key: tensors[name] for key, name in stored.items() if name in tensors}
    adapted.load_state_dict(found, strict=False)
    return set(found)


def _normal(name: str, value: Any) -> Any:
    """One spelling for each value of an option."""
    match name:
        case "model":
            return os.path.realpath(location(value))
        case "load_in_fp8":
            return "row" if value is True else value
        case "block_size":
            return list(value)
    return str(value).removeprefix("torch.")


def _warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=3)
