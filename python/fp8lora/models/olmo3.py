"""OLMo 3: OLMo 2, with a sliding window in most layers."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_NORM = "Olmo3RMSNorm"

FAMILY = Family(
    "olmo3",
    "Olmo3Model",
    Layer(
        "Olmo3DecoderLayer",
        Attention(
            "Olmo3Attention",
            None,
            Norm("post_attention_layernorm", _NORM),
            head_norms=(Norm("q_norm", _NORM), Norm("k_norm", _NORM)),
            window=lambda attention: attention.sliding_window,
        ),
        GatedMLP("Olmo3MLP", None, Norm("post_feedforward_layernorm", _NORM)),
    ),
)
