"""Chooses the rollout backend."""

import importlib.util
import logging
import sys
from typing import Any

from fp8lora.grpo.config import SamplerConfig
from fp8lora.rollout.protocol import Rollout
from fp8lora.rollout.transformers import TransformersRollout
from fp8lora.rollout.vllm.engine.limits import asks_for_drafts, temperature_obstacle

logger = logging.getLogger(__name__)


def start_rollout(
    model: Any, args: SamplerConfig, max_model_len: int, max_num_seqs: int = 8
) -> Rollout:
    """vLLM if it was asked for or can be used, and transformers otherwise."""
    options = getattr(model, "fp8lora_rollout_options", None) or {}
    wanted = options.get("fast_inference") if args.use_vllm is None else args.use_vllm
    installed = wanted is not False and importlib.util.find_spec("vllm") is not None
    if wanted and not installed:
        raise ModuleNotFoundError(
            "use_vllm or fast_inference asks for vLLM, which needs: pip install 'fp8lora[vllm]'"
        )
    # Left to choose, a run does without vLLM rather than sample at another temperature.
    if installed and (obstacle := temperature_obstacle(args.temperature)):
        logger.warning("Sampling with transformers, which is slower: %s.", obstacle)
    elif installed:
        from fp8lora.rollout.vllm import CannotServe, VLLMRollout, why_unusable

        if wanted or (obstacle := why_unusable(model)) is None:
            if not args.disable_tqdm:
                print("Starting the sampler. vLLM can take a minute or two.", file=sys.stderr)
            try:
                return VLLMRollout(
                    model,
                    max_model_len=max_model_len,
                    max_num_seqs=max_num_seqs,
                    activations=args.vllm_activations,
                    gpu_memory_utilization=args.vllm_gpu_memory_utilization,
                    max_lora_rank=options.get("max_lora_rank"),
                    speculation=args.speculation,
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
    if asks_for_drafts(args.speculation):
        logger.warning("speculation='auto' makes no drafts: only vLLM's exact sampler can.")
    return TransformersRollout(model, max_num_seqs=max_num_seqs)
