"""Group Relative Policy Optimization on token ids."""

from fp8lora.episodes.agent.play import AgentError
from fp8lora.grpo.advantages import group_advantages
from fp8lora.grpo.config import GRPOConfig
from fp8lora.grpo.gap import PolicyMismatchError
from fp8lora.grpo.text import TextSampler
from fp8lora.grpo.trainer import GRPOTrainer
from fp8lora.rewards.functions import RewardError
from fp8lora.rewards.verifiers import accuracy

__all__ = [
    "AgentError",
    "GRPOConfig",
    "GRPOTrainer",
    "PolicyMismatchError",
    "RewardError",
    "TextSampler",
    "accuracy",
    "group_advantages",
]
