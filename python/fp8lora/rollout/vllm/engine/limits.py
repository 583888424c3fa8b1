"""Settings that vLLM would refuse or quietly change. Checking them does not import vLLM."""

from collections.abc import Collection
from typing import Any

# vLLM raises a lower temperature to the first, and refuses one above the second.
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0

# The most that two fp32 log-softmaxes of the same logits differ by, on average, at temperature 1.
EXACT_GAP = 1e-5

# Any other value would change the policy, or the meaning of its log-probs.
FIXED: dict[str, Any] = {
    "distributed_executor_backend": "external_launcher",
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "skip_tokenizer_init": True,
    "generation_config": "vllm",
    "logprobs_mode": "processed_logprobs",
    "enable_lora": False,
}
RESERVED = {*FIXED, "model", "dtype", "quantization", "load_format"}


class _Unasked(str):
    """A default, as opposed to the same word from a user."""


SPECULATION, DEFAULT_SPECULATION = ("auto", "off"), _Unasked("auto")
_FOR_DRAFTS = {"speculative_config", "max_num_active_seqs"}
# Whoever sets one of these has sized the engine for no drafts, unless they ask for them too.
SIZES_ENGINE = _FOR_DRAFTS | {
    *("compilation_config", "max_num_batched_tokens"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override"),
}


def asks_for_drafts(speculation: str) -> bool:
    return speculation == "auto" and not isinstance(speculation, _Unasked)


def temperature_obstacle(temperature: float) -> str | None:
    if temperature == 0 or MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
        return None
    return (
        f"vLLM takes a temperature from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}, "
        f"not {temperature:g}"
    )


def check_engine_arguments(names: Collection[str], speculation: str) -> None:
    if speculation not in SPECULATION:
        raise ValueError(f"speculation must be 'auto' or 'off', not {speculation!r}")
    if asks_for_drafts(speculation) and (own := sorted(_FOR_DRAFTS.intersection(names))):
        raise ValueError(f"speculation='auto' sets {', '.join(own)} itself: turn it off for yours")
    if reserved := sorted(RESERVED.intersection(names)):
        raise ValueError(f"the vLLM sampler sets {', '.join(reserved)} itself")
