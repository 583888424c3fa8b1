"""What the fields of `trl.GRPOConfig`, and Unsloth's additions, mean here."""

from typing import Any

from fp8lora.compat.fields import Dialect, as_mapping
from fp8lora.guards.options import SettingError

_HARMLESS = {
    # vLLM always runs in the trainer's process, on its weights, and is sized by the data.
    *("vllm_mode", "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_max_model_length"),
    *("vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout"),
    *("vllm_group_port", "vllm_tensor_parallel_size", "ds3_gather_for_generation"),
    *("cache_implementation", "use_transformers_paged", "use_transformers_continuous_batching"),
    *("transformers_continuous_batching_config", "num_completions_to_print"),
    *("log_multimodal", "log_unique_prompts"),
    # These belong to a setting that is refused.
    *("sapo_temperature_neg", "sapo_temperature_pos", "ref_model_mixup_alpha"),
    *("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg", "ref_model_sync_steps"),
    *("entropy_coef_min", "entropy_coef_max", "entropy_coef_delta", "entropy_target"),
}
_LACKING: dict[str, tuple[Any, ...]] = {
    "repetition_penalty": (1.0,),
    "top_entropy_quantile": (1.0,),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "entropy_coef": (0,),
    **dict.fromkeys(("disable_dropout", "cast_lm_head_to_fp32"), (False,)),
    **dict.fromkeys(("sync_ref_model", "use_adaptive_entropy"), (False,)),
    **dict.fromkeys(("delta", "off_policy_mask_threshold"), ()),
    **dict.fromkeys(("generation_batch_size", "steps_per_generation", "generation_kwargs"), ()),
    **dict.fromkeys(("vllm_structured_outputs_regex", "vllm_importance_sampling_cap"), ()),
    "log_completions_hub_repo": (),
}
# Sampling options as transformers and vLLM name them.
_SAMPLING = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "stop_strings")},
    **dict.fromkeys(("max_new_tokens", "max_tokens"), "max_completion_length"),
    "stop": "stop_strings",
}
# The run's seed decides, a stop string is always kept, and vLLM derives the last.
_SAMPLING_HARMLESS = ("seed", "include_stop_str_in_output", "output_text_buffer_length")


def _respell(settings: dict[str, Any]) -> None:
    steps = settings.get("steps_per_generation")
    if steps is not None and steps == settings.get("gradient_accumulation_steps", 1):
        del settings["steps_per_generation"]
    if (cap := settings.pop("vllm_importance_sampling_cap", None)) is not None:
        settings["vllm_importance_sampling_clip_max"] = cap
    generation = as_mapping("generation_kwargs", settings.pop("generation_kwargs", None))
    vllm = _changed(settings.pop("vllm_sampling_params", None))
    for source, options in (("generation_kwargs", generation), ("vllm_sampling_params", vllm)):
        for name, value in options.items():
            if name not in _SAMPLING_HARMLESS:
                settings[_SAMPLING.get(name, f"{source}.{name}")] = value


def _changed(parameters: Any) -> dict[str, Any]:
    """What was set in a `vllm.SamplingParams`."""
    if parameters is None:
        return {}
    if not hasattr(parameters, "__struct_fields__"):
        raise SettingError(f"vllm_sampling_params must be a SamplingParams, not {parameters!r:.60}")
    default = type(parameters)()
    values = {name: getattr(parameters, name) for name in parameters.__struct_fields__}
    return {n: v for n, v in values.items() if v != getattr(default, n) and not n.startswith("_")}


def _translate(settings: dict[str, Any]) -> None:
    if "steps_per_generation" not in settings:
        raise TypeError("args must be a GRPOConfig, and this is the config of another trainer")
    del settings["generation_batch_size"]  # TRL derives either of the two from the other.
    # TRL corrects for the sampler only under vLLM.
    if not settings["use_vllm"]:
        settings["vllm_importance_sampling_correction"] = False


GRPO = Dialect(_HARMLESS, _LACKING, _translate, _respell)
