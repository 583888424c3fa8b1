"""OLMo 2: norms follow each sublayer, and one takes all the queries or all the keys."""

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_NORM = "Olmo2RMSNorm"

FAMILY = Family(
    "olmo2",
    "Olmo2Model",
    Layer(
        "Olmo2DecoderLayer",
        Attention(
            "Olmo2Attention",
            None,
            Norm("post_attention_layernorm", _NORM),
            head_norms=(Norm("q_norm", _NORM), Norm("k_norm", _NORM)),
        ),
        GatedMLP("Olmo2MLP", None, Norm("post_feedforward_layernorm", _NORM)),
    ),
)
