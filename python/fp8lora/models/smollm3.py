"""SmolLM3: some of its layers have no rotary."""

from operator import attrgetter

from fp8lora.models.family import Attention, Family, Layer

FAMILY = Family(
    "smollm3",
    "SmolLM3",
    Layer(Attention(window=attrgetter("sliding_window"), has_rotary=attrgetter("use_rope"))),
)
