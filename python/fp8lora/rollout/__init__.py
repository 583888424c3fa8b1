"""Sampling from the policy being trained, behind one protocol."""

from fp8lora.rollout.protocol import Completion, Rollout, Sampling
from fp8lora.rollout.trl import trl_rollout_func

__all__ = ["Completion", "Rollout", "Sampling", "trl_rollout_func"]
