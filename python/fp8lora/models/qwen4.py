"""Qwen4: delta nets, attention over the blocks that an indexer picks, and with experts, n-grams.

Its layers mix several residual streams, which no `Layer` describes, so they are not fused.
"""

from fp8lora.models.family import DeltaNet, Family, IndexedAttention, NGrams


def _text(package: str, prefix: str, n_grams: NGrams | None = None) -> Family:
    return Family(
        f"{package}_text",
        prefix,
        delta_net=DeltaNet("GatedDeltaNet"),
        indexed_attention=IndexedAttention("Attention"),
        n_grams=n_grams,
        package=package,
    )


FAMILY = _text("qwen4", "Qwen4Text")
WITH_EXPERTS = _text("qwen4_moe", "Qwen4MoeText", NGrams("PLELayer"))
EXPERIMENTAL = _text("qwen4_exp", "Qwen4ExpText", NGrams("PLELayer"))
WITH_TOWER = Family("qwen4")
WITH_EXPERTS_AND_TOWER = Family("qwen4_moe")
EXPERIMENTAL_WITH_TOWER = Family("qwen4_exp")
