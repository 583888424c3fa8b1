"""Gemma 4's text model: Gemma 3's, with normed values, shared keys, layer inputs and experts."""

from functools import partial
from operator import attrgetter
from typing import Any

from fp8lora.models.family import (
    Attention,
    ExpertsBeside,
    Family,
    GatedMLP,
    Layer,
    LayerInputs,
    Norm,
)


def obstacle(config: Any) -> str | None:
    is_causal = config.use_bidirectional_attention != "all"  # "vision" leaves text as it is
    return None if is_causal else "the model's attention is bidirectional"


def layer(prefix: str) -> Layer:
    """`prefix` begins the names of the classes."""
    norm = partial(Norm, class_name=f"{prefix}RMSNorm")
    return Layer(
        f"{prefix}TextDecoderLayer",
        Attention(
            f"{prefix}TextAttention",
            norm("input_layernorm"),
            norm("post_attention_layernorm"),
            head_norms=(norm("q_norm"), norm("k_norm")),
            value_norm=norm("v_norm"),
            window=attrgetter("sliding_window"),
            borrows_keys=attrgetter("is_kv_shared_layer"),
            lends_keys=attrgetter("store_full_length_kv"),
        ),
        GatedMLP(
            f"{prefix}TextMLP",
            norm("pre_feedforward_layernorm"),
            norm("post_feedforward_layernorm"),
        ),
        ExpertsBeside(
            norm("pre_feedforward_layernorm_2"),
            norm("post_feedforward_layernorm_1"),
            norm("post_feedforward_layernorm_2"),
            f"{prefix}TextRouter",
        ),
        scale="layer_scalar",
    )


FAMILY = Family(
    "gemma4_text",
    "Gemma4TextModel",
    layer("Gemma4"),
    layer_inputs=LayerInputs(
        Norm("post_per_layer_input_norm", "Gemma4RMSNorm"),
        Norm("per_layer_projection_norm", "Gemma4RMSNorm"),
        attrgetter("per_layer_model_projection_scale", "per_layer_input_scale"),
    ),
    embedding="Gemma4TextScaledWordEmbedding",
    package="gemma4",
    obstacle=obstacle,
)
