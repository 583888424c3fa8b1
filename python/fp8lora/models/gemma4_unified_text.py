"""The text model of the Gemma 4 with no encoders. Its attention is the same."""

from functools import partial

from fp8lora.models import gemma4_text
from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_norm = partial(Norm, class_name="Gemma4UnifiedRMSNorm")

FAMILY = Family(
    "gemma4_unified_text",
    "Gemma4UnifiedTextModel",
    Layer(
        "Gemma4UnifiedTextDecoderLayer",
        Attention(
            "Gemma4UnifiedTextAttention",
            _norm("input_layernorm"),
            _norm("post_attention_layernorm"),
            runs_itself=True,
        ),
        GatedMLP(
            "Gemma4UnifiedTextMLP",
            _norm("pre_feedforward_layernorm"),
            _norm("post_feedforward_layernorm"),
        ),
        ending=lambda layer, stream, _: stream * layer.layer_scalar.to(stream.dtype),
    ),
    package="gemma4_unified",
    obstacle=gemma4_text.FAMILY.obstacle,
)
