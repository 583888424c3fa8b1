"""Qwen3-Next: as Qwen3.5-MoE, but a delta net's inputs are joined, and some layers may be dense."""

from operator import attrgetter

from fp8lora.models.family import DeltaNet, Family, Layer, Mixture, Norm, SharedExpert
from fp8lora.models.qwen3_5 import GATED_ATTENTION

_MIXTURE = Mixture(
    norm=Norm("post_attention_layernorm", offset=1.0),
    is_normalized=attrgetter("norm_topk_prob"),
    shared=SharedExpert(),
    dense_class="MLP",
)

FAMILY = Family(
    "qwen3_next",
    "Qwen3Next",
    Layer(GATED_ATTENTION, _MIXTURE),
    DeltaNet("Qwen3NextGatedDeltaNet", qkv_gates=("in_proj_qkvz",)),
    has_draft_layer=True,
    dense_sibling="qwen3_next",
)
