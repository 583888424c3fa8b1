"""What transformers knows about a checkpoint's model: its class, its layers and their names."""

import copy
import json
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from fp8lora.checkpoint import merge
from fp8lora.checkpoint.reader import Description
from fp8lora.checkpoint.source import CheckpointError
from fp8lora.interop.experts import STACKS
from fp8lora.interop.modules import attribute_set

_BAD_SETTING = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)


def read_config(checkpoint: Description, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The transformers config with no quantization entry, and the `options` that it left."""
    options = {"return_unused_kwargs": True, **options}
    if options["trust_remote_code"]:  # its code lies beside the original file
        config, unused = AutoConfig.from_pretrained(checkpoint.source.name, **options)
    else:
        if "auto_map" in checkpoint.config and not _is_built_in(checkpoint.config):
            raise CheckpointError(
                f"{checkpoint.source.name} has its own modelling code (auto_map in config.json); "
                "pass trust_remote_code=True to run it"
            )
        config, unused = _parse_config(checkpoint.config, checkpoint.source.name, **options)
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    _check_sizes(vars(config.get_text_config()))
    config.name_or_path = checkpoint.source.name
    for name in ("name_or_path", "_from_auto"):
        unused.pop(name, None)
    return config, unused


def _check_sizes(settings: dict[str, Any]) -> None:
    """transformers builds a model from some sizes that no model can have, and fails far later."""
    sizes = {name: size for name, size in settings.items() if isinstance(size, int)}
    for name in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if sizes.get(name, 1) < 1:
            raise CheckpointError(f"config.json cannot be used: {name} is {sizes[name]}")
    heads, kv_heads = sizes.get("num_attention_heads"), sizes.get("num_key_value_heads")
    if heads and kv_heads and heads % kv_heads:
        raise CheckpointError(
            f"config.json cannot be used: num_key_value_heads ({kv_heads}) does not divide "
            f"num_attention_heads ({heads})"
        )


def _parse_config(settings: dict[str, Any], origin: str, **options: Any) -> Any:
    """Through a file: only there does transformers read its own spelling of infinity."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(settings))
        try:
            return AutoConfig.from_pretrained(directory, **options)
        except Exception as error:  # its validators raise many types
            reason = str(error).replace(directory, origin)
            raise CheckpointError(f"config.json cannot be used: {reason}") from error


def _is_built_in(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in CONFIG_MAPPING


def _loaders(config: Any) -> list[Any]:
    """The auto classes that build a decoder from this config; the one that we use comes first."""
    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return [AutoModelForCausalLM]
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    is_causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code
    return [AutoModelForCausalLM] * is_causal + [AutoModelForImageTextToText]


def build_skeleton(config: Any, loader: Any = None, **options: Any) -> Any:
    """The model with no memory behind its tensors."""
    try:
        with torch.device("meta"):
            return (loader or _loaders(config)[0]).from_config(config, **options)
    except _BAD_SETTING as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise CheckpointError(
            f"transformers cannot build a causal language model from config.json ({reason})"
        ) from error


def model_names(model: Any, names: Iterable[str]) -> Iterator[tuple[str, set[str]]]:
    """Each stored name, and what the model may call the tensor that it goes into."""
    transforms = get_model_conversion_mapping(model)
    prefix = f"{model.base_model_prefix}."
    for name in names:
        renamed = name
        for transform in transforms:
            renamed, _ = transform.rename_source_key(renamed)
        yield name, {name, renamed, prefix + renamed, renamed.removeprefix(prefix)}


def unloaded_names(model: Any, names: Iterable[str]) -> list[str]:
    """Those of a checkpoint's tensors for which the model, adapters aside, has no place."""
    own = {
        f"{prefix}.{key}".lstrip(".")
        for prefix, layer in merge.plain_layers(model).items()
        for key in merge.own_tensors(layer)
    }
    return [name for name, spellings in model_names(model, names) if own.isdisjoint(spellings)]


def loaded_names(config: dict[str, Any], names: Collection[str]) -> set[str]:
    """What the classes that load a multimodal checkpoint call these of its tensors."""
    if not (config.get("text_config") and _is_built_in(config)):
        return set()
    parsed = _parse_config(config, "the export", trust_remote_code=False)
    found = set()
    for loader in _loaders(parsed):
        model = build_skeleton(copy.deepcopy(parsed), loader, trust_remote_code=False)
        spellings = {s for _, own in model_names(model, names) for s in own}
        found |= spellings & model.state_dict().keys()
    return found


def expert_matrix_names(model: Any) -> dict[str, list[str]]:
    """For each stack, what follows an expert's number in the names that transformers stacks.

    It is empty if transformers reads this model's experts only as whole stacks. It would then drop
    their scales, were they FP8.
    """
    return {
        stack: [re.sub(r"[\\$]", "", name.partition("*")[2]) for name in step.source_patterns]
        for step in get_model_conversion_mapping(model)
        for stack, parts in STACKS.items()
        if step.target_patterns[0].endswith(f"experts.{stack}")
        and sum(".*." in name for name in step.source_patterns) == parts
    }


def rearranged_matrices(model: Any, weights: Mapping[str, Tensor]) -> list[str]:
    """Those that transformers cuts out of a stored tensor, or transposes, as it loads."""
    steps = [s for s in get_model_conversion_mapping(model) if isinstance(s, WeightConverter)]
    backwards = [step.reverse_transform() for step in steps]
    return [
        name
        for name, weight in weights.items()
        if weight.dim() == 2 and any(step.rename_source_key(name)[1] for step in backwards)
    ]


def with_stored_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the renaming and stacking that transformers applies to some models as it loads."""
    # Some conversions look up a parameter's shape, by a name that adapters have changed.
    find = model.get_parameter
    with attribute_set(model, "get_parameter", lambda n: tensors[n] if n in tensors else find(n)):
        return revert_weight_conversion(model, tensors)
