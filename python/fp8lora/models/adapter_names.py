"""One adapter for both classes of a multimodal checkpoint.

What the text class calls `model.layers`, the published class calls `model.language_model.layers`.
PEFT leaves at zero an adapter whose names are the other class's.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from fp8lora.models.multimodal import text_model_name

PEFT_PREFIX = "base_model.model."
_TEXT, _PUBLISHED = "model.", "model.language_model."
# Text classes that are published only with towers, and whose prefixes transformers does not state.
_PREFIXES = {
    "dots3_note_text": (_TEXT, _PUBLISHED),
    "llama4_text": ("", "language_model."),
    "mllama_text_model": (_TEXT, _PUBLISHED),
}


def _kind(model: Any) -> str:
    return getattr(getattr(model, "config", None), "model_type", None) or ""


def _prefixes(model: Any) -> tuple[str, str]:
    """How names begin in a text class, and how the same begin in the published class."""
    return _PREFIXES.get(_kind(model), (_TEXT, _PUBLISHED))


def _removes_wrapper(conversions: Any) -> bool:
    return any(getattr(c, "prefix_to_remove", None) == "language_model" for c in conversions or ())


def _is_text_class(model: Any) -> bool:
    """Whether transformers can load this class from a multimodal checkpoint's names."""
    kind = _kind(model)
    return kind in _PREFIXES or _removes_wrapper(get_checkpoint_conversion_mapping(kind))


def _is_published_class(model: Any) -> bool:
    return f"{text_model_name(model)}." == _PUBLISHED


def was_loaded_as_text(model: Any) -> bool:
    """Whether transformers did load it from such names."""
    used = getattr(model, "_weight_conversions", None)
    return _is_text_class(model) and (_kind(model) in _PREFIXES or _removes_wrapper(used))


def key_mapping(model: Any) -> dict[str, str]:
    """PEFT's `key_mapping` from the other class's names to the model's, if it has another."""
    if _is_text_class(model):
        text, published = _prefixes(model)
        return {f"^{re.escape(published)}": text}
    if _is_published_class(model):
        own = {*model.get_decoder()._modules} - {*model.base_model._modules}
        return {rf"^model\.(?=({'|'.join(sorted(own))})\.)": _PUBLISHED}
    return {}


def accept_either_names(model: Any) -> None:
    """`PeftModel.from_pretrained` takes its default `key_mapping` from the model."""
    if mapping := key_mapping(model):
        model._checkpoint_conversion_mapping = mapping


def _published_name(model: Any, name: str, prefix: str = "") -> str:
    text, published = (prefix + each for each in _prefixes(model))
    return published + name.removeprefix(text) if name.startswith(text) else name


def with_both_names(
    model: Any, tensors: Mapping[str, Tensor], prefix: str = PEFT_PREFIX
) -> dict[str, Tensor]:
    """A text class's adapter, for stock PEFT on either class, where nothing is renamed."""
    twins = {_published_name(model, key, prefix): tensor for key, tensor in tensors.items()}
    return {key: tensor.clone() for key, tensor in {**tensors, **twins}.items()}


def _has_other_names(model: Any, keys: Collection[str]) -> bool:
    names = [key.removeprefix(PEFT_PREFIX) for key in keys]
    return any(re.match(pattern, name) for pattern in key_mapping(model) for name in names)


def tower_keys(model: Any, keys: Collection[str]) -> list[str]:
    """Those of a published class's adapter that lie in a part which the text class lacks."""
    if not (_is_text_class(model) and _has_other_names(model, keys)):
        return []
    parent, _ = _prefixes(model)
    inside, own = PEFT_PREFIX + parent, model.get_submodule(parent.rstrip("."))._modules
    text = tuple(f"{inside}{name}." for name in ("language_model", *own))
    return [key for key in keys if key.startswith(inside) and not key.startswith(text)]


def settings_to_load(model: Any, config: Any, keys: Collection[str]) -> dict[str, Any]:
    """What to change in the config of an adapter with these tensors, for it to fit the model."""
    if not _has_other_names(model, keys):
        return {}
    return _portable_settings(model, config, is_for_published=_is_text_class(model))


def settings_to_save(model: Any, config: Any) -> dict[str, Any]:
    """What to change in a text class's config, for it to mean the same on both classes."""
    return _portable_settings(model, config, is_for_published=False)


def _portable_settings(model: Any, config: Any, *, is_for_published: bool) -> dict[str, Any]:
    """Lists layers by the end of their names, where the config tells the two prefixes apart."""
    decoder = model.get_submodule(text_model_name(model) or "model")
    names = {name: _TEXT + name for name in _layer_names(decoder)}
    spellings = {}  # the one that the config means, and then the other
    for name, text in (names | {"lm_head": "lm_head"}).items():
        published = _published_name(model, text)
        spellings[name] = (published, text) if is_for_published else (text, published)
    changes = _portable_suffixes(config)

    def is_target(name: str) -> bool:
        return bool(config.target_modules and check_target_module_exists(config, name))

    targets = [name for name, (own, _) in spellings.items() if is_target(own)]
    if targets != [name for name, (_, theirs) in spellings.items() if is_target(theirs)]:
        selectors = ("exclude_modules", "layers_to_transform", "layers_pattern")
        changes |= {field: None for field in selectors if hasattr(config, field)}
        changes["target_modules"] = targets
    for field in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, field, None) or {}
        values = {
            name: [pattern.get(get_pattern_key(pattern, full)) for full in spellings[name]]
            for name in targets
        }
        if any(own != theirs for own, theirs in values.values()):
            changes[field] = {name: own for name, (own, _) in values.items() if own is not None}
    return changes


def _portable_suffixes(config: Any) -> dict[str, Any]:
    def inner(name: str) -> str:
        return re.sub(r"^(model\.)?language_model\.(model\.)?|^model\.", "", name)

    def ending(name: str) -> str:
        """These match the end of a name, even inside a word, so `model.` fits both classes."""
        return inner(name) if inner(name) in (name, "lm_head") else _TEXT + inner(name)

    changes: dict[str, Any] = {}
    for field, shorten in (("modules_to_save", ending), ("target_parameters", inner)):
        if names := getattr(config, field, None):
            changes[field] = [shorten(name) for name in names]
    if isinstance(tokens := getattr(config, "trainable_token_indices", None), dict):
        changes["trainable_token_indices"] = {ending(name): ids for name, ids in tokens.items()}
    return changes


def _layer_names(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """An adapted layer counts as one."""
    for name, child in module.named_children():
        yield prefix + name
        if not isinstance(child, BaseTunerLayer):
            yield from _layer_names(child, f"{prefix}{name}.")
