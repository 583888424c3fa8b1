"""Turns a trainer's `model` and `peft_config` into the model that it trains."""

import logging
import os
from typing import Any

from peft import LoraConfig, PeftModel
from transformers import set_seed

from fp8lora.checkpoint.adapter import CONFIG_FILE, Adapter, from_adapter
from fp8lora.checkpoint.load import from_pretrained
from fp8lora.checkpoint.source import HUB_OPTIONS, Source
from fp8lora.guards.device import resolve_device
from fp8lora.memory.outline import outline, outline_of_adapter
from fp8lora.memory.resident import refuse_if_hopeless
from fp8lora.models.published_adapters import save_with_published_names
from fp8lora.models.targets import expert_layers, linear_layers
from fp8lora.nn.convert import get_peft_model
from fp8lora.training.config import TrainingConfig
from fp8lora.training.model import default_dtype

logger = logging.getLogger(__name__)

_ADAPTER_ADVICE = "pass peft_config=peft.LoraConfig(...), or a model from get_peft_model"


def trainable_model(
    model: Any, peft_config: Any, args: TrainingConfig, *, needs_adapter: bool
) -> Any:
    """A name is loaded in FP8 if it is to have an adapter, and otherwise for full fine-tuning."""
    options = dict(args.model_init_kwargs or {})
    if isinstance(model, str | os.PathLike):
        model = _load(model, options, peft_config, args, needs_adapter)
    elif unused := options.keys() - {"trust_remote_code", "device_map"}:
        logger.warning("The model is already loaded, so %s has no effect.", min(unused))
    if peft_config is not None:
        if isinstance(model, PeftModel):
            raise ValueError("the model already has an adapter: leave peft_config out to train it")
        set_seed(args.seed)
        return get_peft_model(model, peft_config)
    if needs_adapter and not isinstance(model, PeftModel):
        raise TypeError(
            f"GRPO trains an adapter, and the {type(model).__name__} has none: {_ADAPTER_ADVICE}"
        )
    save_with_published_names(model)  # Its adapter may have come from PEFT itself.
    return model


def sampling_model(model: Any) -> Any:
    """The model, loaded if it is a name."""
    if not isinstance(model, str | os.PathLike):
        return model
    if not _is_adapter(model, {}):
        base = from_pretrained(model, dtype=default_dtype(resolve_device(None)))
        # A new adapter changes no output, and lets vLLM share the weights.
        targets = linear_layers(base) if expert_layers(base) else "all-linear"
        lora = LoraConfig(target_modules=targets, target_parameters=[])
        return get_peft_model(base, lora).eval()
    return from_adapter(model)


def _is_adapter(name: Any, options: dict[str, Any]) -> bool:
    source = Source(name, **{key: options[key] for key in HUB_OPTIONS if key in options})
    return source.find("config.json") is None and source.find(CONFIG_FILE) is not None


def _load(
    name: Any, options: dict[str, Any], peft_config: Any, args: TrainingConfig, needs_adapter: bool
) -> Any:
    device = resolve_device(options.get("device_map"))
    if getattr(args, "fsdp", False) and not getattr(peft_config, "use_dora", False):
        options.setdefault("fsdp", True)
    if _is_adapter(name, options):
        refuse_if_hopeless(lambda: outline_of_adapter(Adapter(name), **options), args, device)
        return from_adapter(name, is_trainable=True, **options)
    is_full = peft_config is None
    if needs_adapter and is_full:
        raise TypeError(f"GRPO trains an adapter, and {name} has none: {_ADAPTER_ADVICE}")
    options.setdefault("dtype", default_dtype(device))
    options["dtype"] = options.pop("torch_dtype", None) or options["dtype"]
    options.setdefault("load_in_fp8", not is_full)
    lora = None if is_full else lambda base: peft_config
    refuse_if_hopeless(lambda: outline(name, lora, **options), args, device)
    model = from_pretrained(name, **options)
    return model.requires_grad_() if is_full else model
