"""The text model of Qwen3.5 with experts. Its block has a shared expert too."""

from functools import partial

from .family import Attention, DeltaNet, Family, Layer, Mixture, Norm

_norm = partial(Norm, class_name="Qwen3_5MoeRMSNorm", offset=1.0)

FAMILY = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeTextModel",
    Layer(
        "Qwen3_5MoeDecoderLayer",
        Attention(
            "Qwen3_5MoeAttention",
            _norm("input_layernorm"),
            head_norms=(_norm("q_norm"), _norm("k_norm")),
            has_gates=True,
        ),
        Mixture(_norm("post_attention_layernorm")),
    ),
    DeltaNet("Qwen3_5MoeGatedDeltaNet", Norm("norm", "Qwen3_5MoeRMSNormGated")),
    dense_sibling="qwen3_5_text",
    package="qwen3_5_moe",
)
