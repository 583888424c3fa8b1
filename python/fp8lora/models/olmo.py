"""OLMo 2 and 3: norms follow each sublayer, and one takes all the queries or all the keys."""

from dataclasses import replace
from operator import attrgetter

from fp8lora.models.family import (
    HEAD_NORMS,
    Attention,
    Family,
    GatedMLP,
    Layer,
    Norm,
)

_ATTENTION = Attention(
    norm=None, norm_after=Norm("post_attention_layernorm"), head_norms=HEAD_NORMS
)
_MLP = GatedMLP(norm=None, norm_after=Norm("post_feedforward_layernorm"))

OLMO_2 = Family("olmo2", "Olmo2", Layer(_ATTENTION, _MLP))
OLMO_3 = Family(
    "olmo3", "Olmo3", Layer(replace(_ATTENTION, window=attrgetter("sliding_window")), _MLP)
)
