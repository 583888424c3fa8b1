"""Rollouts from a vLLM engine that reads the trainer's own weights.

Importing this package does not import vLLM. Starting a `VLLMRollout` does.
"""

from fp8lora.rollout.vllm.rollout import VLLMRollout
from fp8lora.rollout.vllm.support import CannotServe, why_unusable

__all__ = ["CannotServe", "VLLMRollout", "why_unusable"]
