"""Gemma 4's text model. Its attention shares keys between layers, so it stays transformers'."""

from functools import partial
from typing import Any

from torch import Tensor

from fp8lora.models.family import Attention, Family, GatedMLP, Layer, Norm

_norm = partial(Norm, class_name="Gemma4RMSNorm")


def _obstacle(config: Any) -> str | None:
    is_causal = config.use_bidirectional_attention != "all"  # "vision" leaves text as it is
    return None if is_causal else "the model's attention is bidirectional"


def _ending(layer: Any, stream: Tensor, per_layer_input: Tensor | None) -> Tensor:
    if layer.hidden_size_per_layer_input:
        gated = layer.act_fn(layer.per_layer_input_gate(stream)) * per_layer_input
        stream = stream + layer.post_per_layer_input_norm(layer.per_layer_projection(gated))
    return stream * layer.layer_scalar.to(stream.dtype)


FAMILY = Family(
    "gemma4_text",
    "Gemma4TextModel",
    Layer(
        "Gemma4TextDecoderLayer",
        Attention(
            "Gemma4TextAttention",
            _norm("input_layernorm"),
            _norm("post_attention_layernorm"),
            runs_itself=True,
        ),
        GatedMLP(
            "Gemma4TextMLP", _norm("pre_feedforward_layernorm"), _norm("post_feedforward_layernorm")
        ),
        ending=_ending,
        argument="per_layer_input",
        obstacle=lambda layer: "it has experts" if layer.enable_moe_block else None,
    ),
    package="gemma4",
    obstacle=_obstacle,
)
