"""SmolLM3: some of its layers have no rotary."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "smollm3",
    "SmolLM3Model",
    Layer(
        "SmolLM3DecoderLayer",
        Attention(
            "SmolLM3Attention",
            Norm("input_layernorm", "SmolLM3RMSNorm"),
            window=lambda attention: attention.sliding_window,
            has_rotary=lambda attention: attention.use_rope,
        ),
        GatedMLP("SmolLM3MLP", Norm("post_attention_layernorm", "SmolLM3RMSNorm")),
    ),
)
