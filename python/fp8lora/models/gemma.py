"""The first Gemma: its norms' weights are stored less one, and its embeddings are scaled."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "gemma",
    "GemmaModel",
    Layer(
        "GemmaDecoderLayer",
        Attention("GemmaAttention", Norm("input_layernorm", "GemmaRMSNorm", offset=1.0)),
        GatedMLP("GemmaMLP", Norm("post_attention_layernorm", "GemmaRMSNorm", offset=1.0)),
    ),
    embedding="GemmaTextScaledWordEmbedding",
)
