"""Gemma 4: Gemma 3, with normed values, shared keys, layer inputs and experts."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

from fp8lora.models.family import (
    HEAD_NORMS,
    Attention,
    ExpertsBeside,
    Family,
    GatedMLP,
    Layer,
    LayerInputs,
    Norm,
)


def _obstacle(config: Any) -> str | None:
    is_causal = config.use_bidirectional_attention != "all"  # "vision" leaves text as it is
    return None if is_causal else "the model's attention is bidirectional"


FAMILY = Family(
    "gemma4_text",
    "Gemma4",
    Layer(
        Attention(
            "TextAttention",
            norm_after=Norm("post_attention_layernorm"),
            head_norms=HEAD_NORMS,
            value_norm=Norm("v_norm"),
            window=attrgetter("sliding_window"),
            borrows_keys=attrgetter("is_kv_shared_layer"),
            lends_keys=attrgetter("store_full_length_kv"),
        ),
        GatedMLP("TextMLP", Norm("pre_feedforward_layernorm"), Norm("post_feedforward_layernorm")),
        ExpertsBeside(
            Norm("pre_feedforward_layernorm_2"),
            Norm("post_feedforward_layernorm_1"),
            Norm("post_feedforward_layernorm_2"),
            "TextRouter",
        ),
        class_name="TextDecoderLayer",
        scale="layer_scalar",
    ),
    decoder="TextModel",
    layer_inputs=LayerInputs(
        Norm("post_per_layer_input_norm"),
        Norm("per_layer_projection_norm"),
        attrgetter("per_layer_model_projection_scale", "per_layer_input_scale"),
    ),
    embedding="TextScaledWordEmbedding",
    package="gemma4",
    obstacle=_obstacle,
)
WITH_TOWERS = Family("gemma4")

# This one embeds images and sound with no encoder, and has no inputs for each layer.
UNIFIED = replace(
    FAMILY,
    model_type="gemma4_unified_text",
    prefix="Gemma4Unified",
    layer_inputs=None,
    package="gemma4_unified",
)
UNIFIED_WITH_EMBEDDERS = Family("gemma4_unified")
