"""The sizes of a model's drafter."""

from typing import Any, NamedTuple

from fp8lora.models import text_family
from fp8lora.models.family import GatedMLP

_ROTARY_BASE = 1e4


class Heads(NamedTuple):
    """Those of one of the policy's layers, so that the drafter's pages are of the same kind."""

    queries: int
    keys: int
    dim: int
    window: int | None


class Shape(NamedTuple):
    hidden: int
    heads: Heads
    inner: int  # of the MLP
    turned: int  # of a head's values, by the rotary
    rotary_base: float = _ROTARY_BASE
    has_gates: bool = False  # of the attention's output

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        hidden, (queries, keys, dim, _) = self.hidden, self.heads
        return {
            "mix": (hidden, 3 * hidden),
            "join": (hidden, 2 * hidden),
            "qkv": (((1 + self.has_gates) * queries + 2 * keys) * dim, hidden),
            "output": (hidden, queries * dim),
            "gate_up": (2 * self.inner, hidden),
            "down": (hidden, self.inner),
        }


def shape_of(model: Any, heads: Heads) -> Shape:
    """In a family with a draft layer it is that layer's, whether or not the checkpoint has one."""
    family, hidden = text_family(model), model.get_output_embeddings().weight.shape[1]
    if not (family and family.layer and family.has_draft_layer):
        return Shape(hidden, heads, 2 * hidden, heads.dim)
    config, turned = (
        model.config.get_text_config(),
        2 * len(model.get_decoder().rotary_emb.inv_freq),
    )
    inner = config.intermediate_size if is_dense(model) else 2 * hidden
    base = config.rope_parameters["rope_theta"]
    return Shape(hidden, heads, inner, turned, base, family.layer.mixer.has_gates)


def is_dense(model: Any) -> bool:
    family = text_family(model)
    return bool(family and family.layer and type(family.layer.feed_forward) is GatedMLP)
