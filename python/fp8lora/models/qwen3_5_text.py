"""Qwen3.5's text model. The fused layer lacks its norms' offset, output gate and partial rotary."""

from .family import DeltaNet, Family

FAMILY = Family("qwen3_5_text", delta_net=DeltaNet("Qwen3_5GatedDeltaNet"), package="qwen3_5")
