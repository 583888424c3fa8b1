"""The first Gemma: its norms' weights are stored less one, and its embeddings are scaled."""

from functools import partial

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_norm = partial(Norm, offset=1.0)

FAMILY = Family(
    "gemma",
    "Gemma",
    Layer(
        Attention(norm=_norm("input_layernorm")), GatedMLP(norm=_norm("post_attention_layernorm"))
    ),
    embedding="TextScaledWordEmbedding",
)
