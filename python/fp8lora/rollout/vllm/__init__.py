"""Rollouts from a vLLM engine that reads the trainer's own weights.

Importing this package does not import vLLM. Starting a `VLLMRollout` does.
"""

from fp8lora.rollout.vllm.rollout import VLLMRollout
from fp8lora.rollout.vllm.support import why_unusable

__all__ = ["VLLMRollout", "why_unusable"]
