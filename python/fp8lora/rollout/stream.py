"""The name under which vLLM's engine still imports the driver's `generate`."""

from fp8lora.rollout.driver import generate

__all__ = ["generate"]
