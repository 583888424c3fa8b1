"""The parts from which a family is declared. Names are those in transformers' model file.

The defaults are Llama's. A class's name may leave out its family's `prefix`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, `(weight + offset) * x / rms(x)`."""

    attribute: str
    class_name: str = "RMSNorm"
    offset: float = 0.0


HEAD_NORMS = Norm("q_norm"), Norm("k_norm")


@dataclass(frozen=True)
class Attention:
    """`stream + norm_after(output(attention(rotary(head_norms(qkv(norm(stream)))))))`.

    The functions read the attention module.
    """

    class_name: str = "Attention"
    norm: Norm | None = Norm("input_layernorm")
    norm_after: Norm | None = None
    # Of the queries and of the keys: head by head, or all at once if their weights are that wide.
    head_norms: tuple[Norm, Norm] | None = None
    value_norm: Norm | None = None  # with no weight. A layer with no `v_proj` norms its raw keys
    window: Callable[[Any], int | None] | None = None
    has_rotary: Callable[[Any], bool] = lambda attention: True
    query_scale: Callable[[Any, Tensor], Tensor] | None = None  # for each of the position ids
    has_gates: bool = False  # each query is followed by a gate, whose sigmoid scales its output
    # A layer that borrows has only queries. It reads the last of its `layer_type` that lends.
    borrows_keys: Callable[[Any], bool] = lambda attention: False
    lends_keys: Callable[[Any], bool] = lambda attention: False
    attribute: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"


@dataclass(frozen=True)
class GatedMLP:
    """`stream + norm_after(down(activation(gate(norm(stream))) * up(norm(stream))))`."""

    class_name: str = "MLP"
    norm: Norm | None = Norm("post_attention_layernorm")
    norm_after: Norm | None = None
    attribute: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    down: str = "down_proj"


@dataclass(frozen=True)
class SharedExpert:
    """`sigmoid(gate(x)) * mlp(x)`, which is added to the routed experts' sum."""

    class_name: str = "MLP"
    attribute: str = "shared_expert"
    gate: str = "shared_expert_gate"


@dataclass(frozen=True)
class Mixture:
    """`stream + experts(norm(stream))`. A token takes the router's `top_k` experts, weighted by a
    softmax of its logits.

    `is_normalized` reads the router, and says whether those weights add up to 1.
    """

    class_name: str = "SparseMoeBlock"
    norm: Norm | None = Norm("post_attention_layernorm")
    router_class: str = "TopKRouter"
    is_normalized: Callable[[Any], bool] = lambda router: True
    shared: SharedExpert | None = None
    dense_class: str | None = None  # of the gated MLP that some layers have in its place
    attribute: str = "mlp"
    router: str = "gate"
    experts: str = "experts"


@dataclass(frozen=True)
class ExpertsBeside:
    """Experts that some layers have beside their gated MLP. Before its `norm_after`, the update is
    then `after_mlp(mlp's) + after_experts(experts(norm(stream)))`.

    The router reads the stream through a norm of its own, and has a scale for each expert's weight.
    """

    norm: Norm
    after_mlp: Norm
    after_experts: Norm
    router_class: str
    router: str = "router"
    experts: str = "experts"


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net, which some layers have in place of attention, between the same norms."""

    class_name: str
    gated_norm: Norm = Norm("norm", "RMSNormGated")
    attribute: str = "linear_attn"
    qkv_gates: tuple[str, ...] = ("in_proj_qkv", "in_proj_z")
    output: str = "out_proj"
    gates_by_silu: Callable[[Any], bool] = lambda net: True  # or else by a sigmoid


@dataclass(frozen=True)
class IndexedAttention:
    """Gated attention in which a query sees only the blocks of keys that its `indexer` picks."""

    class_name: str
    attribute: str = "self_attn"


@dataclass(frozen=True)
class NGrams:
    """Embeddings of each token with the ones before it, which some layers add to the stream."""

    class_name: str
    attribute: str = "ple"


@dataclass(frozen=True)
class LayerInputs:
    """A small vector for each token and layer, in models whose layers have a `gate`.

    The decoder makes `(model_norm(model_projection(embedded) * a) + table(token)) * b`, where `a`
    and `b` are its `scales`. After its feed-forward, a layer takes
    `stream + norm(projection(activation(gate(stream)) * input))`.
    """

    norm: Norm
    model_norm: Norm
    scales: Callable[[Any], tuple[float, float]]
    gate: str = "per_layer_input_gate"
    activation: str = "act_fn"
    projection: str = "per_layer_projection"
    model_projection: str = "per_layer_model_projection"
    table: str = "embed_tokens_per_layer"


@dataclass(frozen=True)
class Streams:
    """A token has `n` residual streams, and the mixer and the feed-forward each a gate to them.

    With `x = norm(streams)`, stream by stream, it reads `mean(sigmoid(up(silu(down(x) / n))) * x)`.
    Each stream then takes its update, times `2 * sigmoid(shares(x) / n)`.
    """

    class_name: str
    norm: Norm
    attributes: tuple[str, str] = ("attn_hyper_connection", "mlp_hyper_connection")
    last: str = "hyper_connection_mixer"  # the decoder's gate, which stands for a last norm
    # `down`, `up` and `shares`
    linears: tuple[str, ...] = (
        "input_mix_weight_down",
        "input_mix_weight_up",
        "block_inject_weight",
    )


@dataclass(frozen=True)
class Layer:
    mixer: Attention = Attention()
    feed_forward: GatedMLP | Mixture = GatedMLP()
    experts_beside: ExpertsBeside | None = None
    class_name: str = "DecoderLayer"
    multiplier: str | None = None  # the layer's attribute that scales each update to the stream
    dropouts: tuple[str, ...] = ()  # of those updates; a layer is fused while they drop nothing
    scale: str | None = None  # the layer's buffer that multiplies its result
    streams: Streams | None = None

    @property
    def stream_norm(self) -> Norm:
        """One that is as wide as the stream."""
        if own := self.streams:
            return replace(own.norm, attribute=f"{own.attributes[0]}.{own.norm.attribute}")
        norm = self.feed_forward.norm or getattr(self.feed_forward, "norm_after", None)
        assert norm is not None
        return norm


@dataclass(frozen=True)
class Family:
    """Declaring a family says that its tokens meet only in causal attention and in its
    `delta_net`, `indexed_attention` and `n_grams`, so that sequences can share a row.

    With a `layer`, those layers are fused too. A family that wraps another's text model has none.
    """

    model_type: str
    prefix: str = ""  # of the names of its classes
    layer: Layer | None = None
    delta_net: DeltaNet | None = None
    indexed_attention: IndexedAttention | None = None
    n_grams: NGrams | None = None
    decoder: str = "Model"  # its class
    layer_inputs: LayerInputs | None = None
    embedding: str | None = None  # its class, if that is not `nn.Embedding`
    embedding_multiplier: str | None = None  # an attribute of the decoder
    position_axes: int = 1  # of its rotary embedding; on text, they all have the same position
    has_draft_layer: bool = False  # Its checkpoints may: `rollout/drafting/mtp.py` has the names.
    dense_sibling: str | None = None  # the family that has MLPs for experts, and is otherwise alike
    package: str | None = None  # in transformers.models, if it is not named `model_type`
    # Given the config, why what is said above does not hold for it.
    obstacle: Callable[[Any], str | None] = lambda config: None

    @property
    def has_streams(self) -> bool:
        return bool(self.layer and self.layer.streams)

    def stock_final_norm(self, decoder: Any) -> Norm | None:
        """The decoder's last norm, which is like the layers', unless it has been replaced."""
        if self.layer is None:
            return None
        like = self.layer.stream_norm
        is_stock = self.defines(type(getattr(decoder, "norm", None)), like.class_name)
        return replace(like, attribute="norm") if is_stock else None

    def stock_last_gate(self, decoder: Any) -> Any:
        """With gated streams, the module that the decoder has in that norm's place, or None."""
        if self.layer is None or (part := self.layer.streams) is None:
            return None
        gate = getattr(decoder, part.last, None)
        return gate if self.defines(type(gate), part.class_name) else None

    def delta_nets(self, model: Any) -> list[Any]:
        return modules_of(self.delta_net, model)

    def defines(self, cls: type, class_name: str | None) -> bool:
        """Whether `cls` is transformers' own class of that name, with its own `forward`."""
        if class_name not in (cls.__name__, cls.__name__.removeprefix(self.prefix)):
            return False
        package = self.package or self.model_type
        forward: Any = getattr(cls, "forward", None)
        return (
            cls.__module__
            == forward.__module__
            == f"transformers.models.{package}.modeling_{package}"
        )


def modules_of(part: DeltaNet | IndexedAttention | NGrams | None, model: Any) -> list[Any]:
    if part is None:
        return []
    return [module for name, module in model.named_modules() if name.endswith(f".{part.attribute}")]
