"""Qwen3.5: most layers have a delta net, and the others gate their attention."""

from dataclasses import replace
from functools import partial

from fp8lora.models.family import (
    Attention,
    DeltaNet,
    Family,
    GatedMLP,
    Layer,
    Mixture,
    Norm,
    SharedExpert,
)

_norm = partial(Norm, offset=1.0)
GATED_ATTENTION = Attention(
    norm=_norm("input_layernorm"), head_norms=(_norm("q_norm"), _norm("k_norm")), has_gates=True
)

FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5",
    Layer(GATED_ATTENTION, GatedMLP(norm=_norm("post_attention_layernorm"))),
    DeltaNet("Qwen3_5GatedDeltaNet"),
    decoder="TextModel",
    position_axes=3,
    has_draft_layer=True,
    package="qwen3_5",
)
WITH_EXPERTS = replace(
    FAMILY,
    model_type="qwen3_5_moe_text",
    prefix="Qwen3_5Moe",
    layer=Layer(
        GATED_ATTENTION, Mixture(norm=_norm("post_attention_layernorm"), shared=SharedExpert())
    ),
    delta_net=DeltaNet("Qwen3_5MoeGatedDeltaNet"),
    dense_sibling="qwen3_5_text",
    package="qwen3_5_moe",
)
WITH_TOWER = Family("qwen3_5")
WITH_EXPERTS_AND_TOWER = Family("qwen3_5_moe")
