"""Arguments of TRL's trainers that ours lack."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

_OWN_OPTIMIZER = "the optimizer is AdamW, whose rate and schedule are set in args"
_OWN_LOSS = "for a loss of your own, give TRL's trainer a model from fp8lora.from_pretrained"
_OWN_METRICS = "evaluation keeps no logits, but a callback's on_evaluate gets the model"
_ADVICE = {
    "tokenizer": "pass it as processing_class",
    "data_collator": "rows are packed unpadded, and assistant_only_loss in args masks other turns",
    "quantization_config": "the base is FP8, with model_init_kwargs={'load_in_fp8': ...} in args",
    "rollout_func": "rollout= takes a sampler, and tools= or environment_factory= add turns",
    "compute_loss_func": _OWN_LOSS,
    **dict.fromkeys(("optimizers", "optimizer_cls_and_kwargs"), _OWN_OPTIMIZER),
    **dict.fromkeys(("compute_metrics", "preprocess_logits_for_metrics"), _OWN_METRICS),
}


def refuse_arguments(given: Mapping[str, Any], config: Any) -> None:
    """All in one message. Those of TRL's that are left at their defaults ask for nothing."""
    advice = _ADVICE | {spec.name: f"set it in the {config.__name__}" for spec in fields(config)}
    problems = [
        f"\n- {name}: {advice.get(name, 'there is no such argument')}"
        for name, value in given.items()
        if not (name in _ADVICE and _is_unset(value))
    ]
    if problems:
        raise TypeError(f"fp8lora's trainer does not take these arguments:{''.join(problems)}")


def _is_unset(value: Any) -> bool:
    return all(part is None for part in (value if isinstance(value, tuple) else [value]))
