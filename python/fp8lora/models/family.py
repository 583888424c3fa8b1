"""The parts from which a family is declared. Names are those in transformers' model file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, `weight * x / rms(x)`."""

    attribute: str
    class_name: str


@dataclass(frozen=True)
class Attention:
    """`stream + output(attention(rotary(head_norms(qkv(norm(stream))))))`."""

    class_name: str
    norm: Norm
    head_norms: tuple[Norm, Norm] | None = None  # of each query head, and of each key head
    window: Callable[[Any], int | None] | None = None  # reads it from the attention module
    attribute: str = "self_attn"
    qkv: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"


@dataclass(frozen=True)
class GatedMLP:
    """`stream + down(silu(gate(norm(stream))) * up(norm(stream)))`."""

    class_name: str
    norm: Norm
    attribute: str = "mlp"
    gate_up: tuple[str, str] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    down: str = "down_proj"


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net, which some layers have in place of attention."""

    class_name: str
    attribute: str = "linear_attn"


@dataclass(frozen=True)
class Layer:
    class_name: str
    mixer: Attention
    feed_forward: GatedMLP


@dataclass(frozen=True)
class Family:
    """Declaring a family says that its tokens meet only in causal attention and in its
    `delta_net`, so that sequences can share a row.

    With a `causal_lm` and its `layer`, its decoder layers are fused too, and vLLM samples from it.
    """

    model_type: str
    causal_lm: str | None = None
    layer: Layer | None = None
    delta_net: DeltaNet | None = None
    final_norm: str = "norm"  # of the same class as the layers' norms
    package: str | None = None  # in transformers.models, if it is not named `model_type`
    # Given the config, why what is said above does not hold for it.
    obstacle: Callable[[Any], str | None] = lambda config: None

    def stock_final_norm(self, causal_lm: Any) -> Any:
        """The norm before the head, unless it is not what was declared."""
        norm = getattr(causal_lm.base_model, self.final_norm, None)
        is_stock = self.layer and self.defines(type(norm), self.layer.mixer.norm.class_name)
        return norm if is_stock else None

    def delta_nets(self, model: Any) -> list[Any]:
        if self.delta_net is None:
            return []
        ending = f".{self.delta_net.attribute}"
        return [module for name, module in model.named_modules() if name.endswith(ending)]

    def defines(self, cls: type, class_name: str | None) -> bool:
        """Whether `cls` is transformers' own class of that name, with its own `forward`."""
        package = self.package or self.model_type
        module = f"transformers.models.{package}.modeling_{package}"
        forward: Any = getattr(cls, "forward", None)
        return cls.__name__ == class_name and cls.__module__ == forward.__module__ == module
