"""Qwen3 with experts."""

from functools import partial

from fp8lora.models.family import Attention, Family, Layer, Mixture, Norm

_norm = partial(Norm, class_name="Qwen3MoeRMSNorm")

FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeModel",
    Layer(
        "Qwen3MoeDecoderLayer",
        Attention(
            "Qwen3MoeAttention",
            _norm("input_layernorm"),
            head_norms=(_norm("q_norm"), _norm("k_norm")),
            window=lambda attention: attention.sliding_window,
        ),
        Mixture(
            "Qwen3MoeSparseMoeBlock",
            _norm("post_attention_layernorm"),
            "Qwen3MoeTopKRouter",
            is_normalized=lambda router: router.norm_topk_prob,
            dense_class="Qwen3MoeMLP",
        ),
    ),
)
