"""Qwen4: gated streams, delta nets, attention over an indexer's blocks, and any n-grams."""

from dataclasses import replace

from fp8lora.models.family import (
    DeltaNet,
    Family,
    GatedMLP,
    IndexedAttention,
    Layer,
    Mixture,
    NGrams,
    Norm,
    SharedExpert,
    Streams,
)
from fp8lora.models.qwen3_5 import GATED_ATTENTION

_STREAMS = Streams("GatedResidual", Norm("hc_norm", offset=1.0))
_LAYER = Layer(replace(GATED_ATTENTION, norm=None), GatedMLP(norm=None), streams=_STREAMS)
_MIXTURE = Mixture(
    norm=None, is_normalized=lambda router: router.norm_topk_prob, shared=SharedExpert()
)

FAMILY = Family(
    "qwen4_text",
    "Qwen4Text",
    _LAYER,
    DeltaNet("GatedDeltaNet", gates_by_silu=lambda net: net.norm.activation == "silu"),
    IndexedAttention("Attention"),
    position_axes=3,
    package="qwen4",
)
WITH_EXPERTS = replace(
    FAMILY,
    model_type="qwen4_moe_text",
    prefix="Qwen4MoeText",
    layer=replace(_LAYER, feed_forward=_MIXTURE),
    n_grams=NGrams("PLELayer"),
    package="qwen4_moe",
)
EXPERIMENTAL = replace(
    WITH_EXPERTS, model_type="qwen4_exp_text", prefix="Qwen4ExpText", package="qwen4_exp"
)
WITH_TOWER = Family("qwen4")
WITH_EXPERTS_AND_TOWER = Family("qwen4_moe")
EXPERIMENTAL_WITH_TOWER = Family("qwen4_exp")
