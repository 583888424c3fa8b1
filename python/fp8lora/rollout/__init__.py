"""Sampling from the policy being trained, behind one protocol."""

from fp8lora.rollout.protocol import Completion, Rollout, Sampling

__all__ = ["Completion", "Rollout", "Sampling"]
