"""Llama, and the models that reuse its class, such as SmolLM2."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "llama",
    "LlamaModel",
    Layer(
        "LlamaDecoderLayer",
        Attention("LlamaAttention", Norm("input_layernorm", "LlamaRMSNorm")),
        GatedMLP("LlamaMLP", Norm("post_attention_layernorm", "LlamaRMSNorm")),
    ),
)
