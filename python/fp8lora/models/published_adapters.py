"""Makes PEFT save a text class's adapters so that its checkpoint's published class loads them."""

import functools
import inspect
import json
import warnings
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from fp8lora.models.adapter_names import (
    key_mapping,
    settings_to_save,
    was_loaded_as_text,
    with_both_names,
)


class _PublishedNames:
    """Mixed into a `PeftModel`'s class. Its modules and its `state_dict` keep their names."""

    _stock: ClassVar[Any]

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        self._stock.save_pretrained(self, *args, **kwargs)
        call = inspect.signature(self._stock.save_pretrained).bind(self, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if not given["safe_serialization"]:
            warnings.warn(
                "a pickled adapter has only the text class's names, and so loads as zeros on the "
                "checkpoint's multimodal class: leave safe_serialization=False out",
                stacklevel=2,
            )
        elif given["is_main_process"]:
            chosen, root = given["selected_adapters"], Path(given["save_directory"])
            for name in self.peft_config if chosen is None else chosen:
                folder = root if name == "default" else root / name
                _rename(folder, self.get_base_model(), self.peft_config[name])

    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(self._stock.load_adapter).bind(self, *args, **kwargs)
        call.arguments.setdefault("key_mapping", key_mapping(self.get_base_model()))
        return self._stock.load_adapter(*call.args, **call.kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty_model, (self._stock,), self.__getstate__()


def save_with_published_names(model: Any) -> None:
    """Changes only a PEFT model whose base is the text class of a multimodal checkpoint."""
    is_stock = isinstance(model, PeftModel) and not isinstance(model, _PublishedNames)
    if is_stock and was_loaded_as_text(model.get_base_model()):
        model.__class__ = _published_class(model.__class__)


def _rename(folder: Path, base: Any, config: Any) -> None:
    weights, settings = folder / SAFETENSORS_WEIGHTS_NAME, folder / CONFIG_NAME
    save_file(with_both_names(load_file(weights)), weights, metadata={"format": "pt"})
    if changes := settings_to_save(base, config):
        stored = json.loads(settings.read_bytes())
        settings.write_text(json.dumps(stored | changes, indent=2, sort_keys=True))


@functools.cache
def _published_class(stock: type) -> type:
    members = {"_stock": stock, "__module__": __name__}
    return type(stock.__name__, (_PublishedNames, stock), members)


def _empty_model(stock: type) -> Any:
    """Pickle cannot find a class that was made at run time, so it calls this."""
    return object.__new__(_published_class(stock))
