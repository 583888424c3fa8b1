"""Ministral 3: its queries grow with their position."""

from operator import attrgetter
from typing import Any

from torch import Tensor

from fp8lora.models.family import Attention, Family, Layer


def _query_scale(attention: Any, positions: Tensor) -> Tensor:
    rope = attention.config.rope_parameters
    spans = positions // rope["original_max_position_embeddings"]
    return 1 + rope["llama_4_scaling_beta"] * (1 + spans).log()


FAMILY = Family(
    "ministral3",
    "Ministral3",
    Layer(Attention(window=attrgetter("config.sliding_window"), query_scale=_query_scale)),
)
WITH_TOWER = Family("mistral3")  # Mistral Small 3's too
