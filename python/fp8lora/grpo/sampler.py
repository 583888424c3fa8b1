"""Chooses the rollout backend."""

import importlib.util
import logging
from typing import Any

from fp8lora.grpo.config import GRPOConfig
from fp8lora.rollout.protocol import Rollout
from fp8lora.rollout.transformers import TransformersRollout

logger = logging.getLogger(__name__)


def start_rollout(model: Any, args: GRPOConfig, max_model_len: int) -> Rollout:
    """vLLM if it was asked for or can be used, and transformers otherwise."""
    options = getattr(model, "fp8lora_rollout_options", None) or {}
    wanted = options.get("fast_inference") if args.use_vllm is None else args.use_vllm
    installed = wanted is not False and importlib.util.find_spec("vllm") is not None
    if wanted and not installed:
        raise ModuleNotFoundError(
            "use_vllm or fast_inference asks for vLLM, which needs: pip install 'fp8lora[vllm]'"
        )
    if installed:
        from fp8lora.rollout.vllm import CannotServe, VLLMRollout, why_unusable

        if wanted or (obstacle := why_unusable(model)) is None:
            try:
                return VLLMRollout(
                    model,
                    max_model_len=max_model_len,
                    max_num_seqs=args.sequences_per_rank,
                    activations=args.vllm_activations,
                    gpu_memory_utilization=args.vllm_gpu_memory_utilization,
                    max_lora_rank=options.get("max_lora_rank"),
                    **(args.vllm_engine_kwargs or {}),
                )
            except CannotServe as error:
                if wanted:
                    raise
                obstacle = str(error)
        logger.warning("Sampling with transformers, which is slower than vLLM: %s.", obstacle)
    if args.vllm_activations:
        logger.warning(
            "vllm_activations has no effect: transformers samples from the model as it is."
        )
    return TransformersRollout(model, max_num_seqs=args.sequences_per_rank)
