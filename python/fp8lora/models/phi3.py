"""Phi-3 and Phi-4: their projections are stored joined."""

from operator import attrgetter

from fp8lora.models.family import Attention, Family, GatedMLP, Layer

FAMILY = Family(
    "phi3",
    "Phi3",
    Layer(
        Attention(window=attrgetter("config.sliding_window"), qkv=("qkv_proj",)),
        GatedMLP(gate_up=("gate_up_proj",), activation="activation_fn"),
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
    ),
)
