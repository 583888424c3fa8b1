"""Qwen3 with experts."""

from operator import attrgetter

from fp8lora.models.family import HEAD_NORMS, Attention, Family, Layer, Mixture

FAMILY = Family(
    "qwen3_moe",
    "Qwen3Moe",
    Layer(
        Attention(head_norms=HEAD_NORMS, window=attrgetter("sliding_window")),
        Mixture(is_normalized=attrgetter("norm_topk_prob"), dense_class="MLP"),
    ),
)
