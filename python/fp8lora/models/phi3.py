"""Phi-3 and Phi-4: their projections are stored joined."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

FAMILY = Family(
    "phi3",
    "Phi3Model",
    Layer(
        "Phi3DecoderLayer",
        Attention(
            "Phi3Attention",
            Norm("input_layernorm", "Phi3RMSNorm"),
            window=lambda attention: attention.config.sliding_window,
            qkv=("qkv_proj",),
        ),
        GatedMLP(
            "Phi3MLP",
            Norm("post_attention_layernorm", "Phi3RMSNorm"),
            gate_up=("gate_up_proj",),
            activation="activation_fn",
        ),
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
    ),
)
