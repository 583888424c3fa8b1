"""Saves a multimodal checkpoint's adapters so that its published class and vLLM load them."""

import functools
import inspect
import json
import warnings
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor

from fp8lora.interop.modules import ReplacedForward
from fp8lora.models.adapter_names import (
    PEFT_PREFIX,
    key_mapping,
    settings_to_save,
    was_loaded_as_text,
    with_both_names,
)
from fp8lora.models.multimodal import towers
from fp8lora.models.targets import excluding


class _PublishedNames:
    """Mixed into a `PeftModel`'s class. Its modules and its `state_dict` keep their names."""

    _stock: ClassVar[Any]

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        self._stock.save_pretrained(self, *args, **kwargs)
        call = inspect.signature(self._stock.save_pretrained).bind(self, *args, **kwargs)
        call.apply_defaults()
        given, base = call.arguments, self.get_base_model()
        if given["safe_serialization"] and given["is_main_process"]:
            chosen, root = given["selected_adapters"], Path(given["save_directory"])
            for name in self.peft_config if chosen is None else chosen:
                _rewrite(root if name == "default" else root / name, base, self.peft_config[name])
        elif not given["safe_serialization"] and was_loaded_as_text(base):
            warnings.warn(
                "a pickled adapter has only the text class's names, and so loads as zeros on the "
                "checkpoint's multimodal class: leave safe_serialization=False out",
                stacklevel=2,
            )

    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(self._stock.load_adapter).bind(self, *args, **kwargs)
        call.arguments.setdefault("key_mapping", key_mapping(self.get_base_model()))
        return self._stock.load_adapter(*call.args, **call.kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty_model, (self._stock,), self.__getstate__()


def save_with_published_names(model: Any, base: Any = None) -> None:
    """Changes only a PEFT model of a multimodal checkpoint. One still being built needs `base`."""
    if isinstance(model, PeftModel) and not isinstance(model, _PublishedNames):
        base = model.get_base_model() if base is None else base
        if was_loaded_as_text(base) or towers(base):
            model.__class__ = _published_class(model.__class__)


def save_own_adapters_alike(base: Any) -> None:
    """After transformers' `add_adapter`, the base's `save_pretrained` asks this for the tensors."""
    if was_loaded_as_text(base):
        base.get_adapter_state_dict = ReplacedForward(base, _own_adapter)


def _own_adapter(base: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    tensors = type(base).get_adapter_state_dict(base, *args, **kwargs)
    return with_both_names(base, tensors, prefix="")


def _rewrite(folder: Path, base: Any, config: Any) -> None:
    weights, settings = folder / SAFETENSORS_WEIGHTS_NAME, folder / CONFIG_NAME
    tensors = load_file(weights)
    if was_loaded_as_text(base):
        tensors, changes = with_both_names(base, tensors), settings_to_save(base, config)
    elif idle := _idle_in_towers(base, tensors):
        tensors = {key: tensor.clone() for key, tensor in tensors.items() if key not in idle}
        changes = {"exclude_modules": excluding(config.exclude_modules, towers(base))}
    else:
        return
    save_file(tensors, weights, metadata={"format": "pt"})
    stored = json.loads(settings.read_bytes())
    settings.write_text(json.dumps(stored | changes, indent=2, sort_keys=True))


def _idle_in_towers(base: Any, tensors: dict[str, Tensor]) -> set[str]:
    """The towers' adapters, if they are still zero and the text model has others.

    vLLM refuses them, and text never trains them.
    """
    inside = tuple(f"{PEFT_PREFIX}{name}." for name in towers(base))
    keys = {key for key in tensors if key.startswith(inside)}
    is_idle = all(".lora_A." in k or (".lora_B." in k and not tensors[k].any()) for k in keys)
    return keys if is_idle and len(keys) < len(tensors) else set()


@functools.cache
def _published_class(stock: type) -> type:
    members = {"_stock": stock, "__module__": __name__}
    return type(stock.__name__, (_PublishedNames, stock), members)


def _empty_model(stock: type) -> Any:
    """Pickle cannot find a class that was made at run time, so it calls this."""
    return object.__new__(_published_class(stock))
