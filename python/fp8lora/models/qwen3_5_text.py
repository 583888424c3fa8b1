"""Qwen3.5's text model: most layers have a delta net, and the others gate their attention."""

from functools import partial

from fp8lora.models.family import Attention, DeltaNet, Family, GatedMLP, Layer, Norm

_norm = partial(Norm, class_name="Qwen3_5RMSNorm", offset=1.0)

FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5TextModel",
    Layer(
        "Qwen3_5DecoderLayer",
        Attention(
            "Qwen3_5Attention",
            _norm("input_layernorm"),
            head_norms=(_norm("q_norm"), _norm("k_norm")),
            has_gates=True,
        ),
        GatedMLP("Qwen3_5MLP", _norm("post_attention_layernorm")),
    ),
    DeltaNet("Qwen3_5GatedDeltaNet", Norm("norm", "Qwen3_5RMSNormGated")),
    position_axes=3,
    package="qwen3_5",
)
