"""The text model of Qwen3.5 with experts."""

from functools import partial

from fp8lora.models.family import Attention, DeltaNet, Family, Layer, Mixture, Norm, SharedExpert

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
        Mixture(
            "Qwen3_5MoeSparseMoeBlock",
            _norm("post_attention_layernorm"),
            "Qwen3_5MoeTopKRouter",
            shared=SharedExpert("Qwen3_5MoeMLP"),
        ),
    ),
    DeltaNet("Qwen3_5MoeGatedDeltaNet", Norm("norm", "Qwen3_5MoeRMSNormGated")),
    position_axes=3,
    dense_sibling="qwen3_5_text",
    package="qwen3_5_moe",
)
