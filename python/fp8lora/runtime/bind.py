"""From a layer and its declaration to a plan, or to the reason why there can be none.

A plan bypasses the layer's modules, so each of them must be exactly what was declared.
"""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..interop import delta_net
from ..interop.experts import ACTIVATIONS
from ..interop.lora import active_adapters, why_not_packable
from ..interop.modules import is_observed
from ..models import family as declared
from ..ops.output_gate import OutputGate
from ..tensor import FP8Tensor
from .adapters import PackedAdapters
from .attention import AttentionInput
from .delta_net import DeltaNetInput
from .mixer import MixerOutput, StockInput, StockOutput
from .mlp import GatedMLP
from .parts import Linear, NoNorm, Norm
from .plan import AttentionPlan, DeltaNetPlan, Plan, Stretch
from .storage import share_quantized_input
from .sublayer import Sublayer
from .update import AddedUpdate, NormedUpdate, ScaledUpdate


class Unfusable(Exception):
    """Says why a layer must run its own modules, and what would change that."""


def bind(layer: nn.Module, family: declared.Family, linear_classes: Sequence[type]) -> Plan:
    """`linear_classes` are the plain and LoRA layers whose `forward` a projection can stand for."""
    assert family.layer is not None
    if reason := family.layer.obstacle(layer):
        raise Unfusable(reason)
    binder = _Binder(layer, family, family.layer, linear_classes)
    if family.delta_net and hasattr(layer, family.delta_net.attribute):
        return binder.delta_net_plan(family.delta_net)
    return binder.stock_mixer_plan() if family.layer.mixer.runs_itself else binder.attention_plan()


class _Binder:
    def __init__(
        self,
        layer: nn.Module,
        family: declared.Family,
        parts: declared.Layer,
        linear_classes: Sequence[type],
    ) -> None:
        self._layer, self._family, self._linear_classes = layer, family, linear_classes
        self._parts = parts
        self._frozen: list[Tensor] = []
        self._gemms: list[list[nn.Module]] = []

    def attention_plan(self) -> AttentionPlan:
        part = self._parts.mixer
        module = self._stock(part.attribute, part.class_name)
        q_norm = k_norm = None
        if part.head_norms:
            q_norm, k_norm = (self._norm(norm, f"{part.attribute}.") for norm in part.head_norms)
            if q_norm.eps != k_norm.eps:
                raise Unfusable("its query and key norms differ in epsilon")
        qkv = self._linear(part.attribute, part.qkv)
        output = MixerOutput(
            self._linear(part.attribute, [part.output]), OutputGate() if part.has_gates else None
        )
        heads = getattr(module, part.output).in_features // module.head_dim, module.head_dim
        options = bool(part.has_rotary(module)), part.has_gates
        entry = AttentionInput(self._norm_before(part), qkv, *heads, q_norm, k_norm, *options)
        before, after = self._stretches([entry], [output, *self._after_mixer()])
        whole = PackedAdapters(self._gemms, with_dropout=True)
        return AttentionPlan(
            module,
            before,
            after,
            self._like(),
            entry,
            part.window,
            part.query_scale,
            self._gemms,
            whole,
        )

    def stock_mixer_plan(self) -> Plan:
        part = self._parts.mixer
        ends = [StockInput(self._norm_before(part))], [StockOutput(), *self._after_mixer()]
        before, after = self._stretches(*ends)
        return Plan(self._layer.get_submodule(part.attribute), before, after, self._like())

    def delta_net_plan(self, part: declared.DeltaNet) -> DeltaNetPlan:
        net = self._stock(part.attribute, part.class_name)
        convolution = self._bypassed(f"{part.attribute}.conv1d")
        is_plain = type(convolution) is nn.Conv1d and convolution.bias is None
        if not is_plain or net.activation != "silu":
            raise Unfusable(f"its {part.attribute}.conv1d is not a plain convolution with a SiLU")
        taps = self._keep_frozen(f"{part.attribute}.conv1d", convolution.weight)
        norm, rest = self._norm_before(self._parts.mixer), self._after_mixer()
        entry = DeltaNetInput(
            norm, self._linear(part.attribute, part.qkv_gates), taps, net.head_v_dim
        )
        weight, eps, _ = self._norm(part.gated_norm, f"{part.attribute}.")
        output = MixerOutput(
            self._linear(part.attribute, [part.output]), OutputGate(weight, eps, is_silu=True)
        )
        before, after, before_rule, after_rule = self._stretches(
            [StockInput(norm)], [StockOutput(), *rest], [entry], [output, *rest]
        )
        return DeltaNetPlan(
            net, before, after, self._like(), entry, before_rule.adapters, after_rule
        )

    def _after_mixer(self) -> list[Sublayer]:
        for name in self._parts.dropouts:
            dropout = self._bypassed(name)
            if type(dropout) is not nn.Dropout or (dropout.training and dropout.p):
                raise Unfusable(f"its {name} drops values out")
        part = self._parts.feed_forward
        if isinstance(part, declared.Mixture):
            return [*self._on_update(self._parts.mixer), AddedUpdate()]
        self._stock(part.attribute, part.class_name)
        kind = type(self._bypassed(f"{part.attribute}.{part.activation}"))
        if kind not in ACTIVATIONS:
            raise Unfusable(f"its activation is a {kind.__name__}, not SiLU or GELU's tanh form")
        gate_up, down = (
            self._linear(part.attribute, names) for names in (part.gate_up, [part.down])
        )
        mlp = GatedMLP(
            self._norm_before(part), gate_up, ACTIVATIONS[kind], down, part.norm_after is not None
        )
        return [*self._on_update(self._parts.mixer), mlp, *self._on_update(part)]

    def _on_update(self, part: declared.Attention | declared.GatedMLP) -> list[Any]:
        steps: list[Any] = [NormedUpdate(self._norm(part.norm_after))] if part.norm_after else []
        multiplier = getattr(self._layer, self._parts.multiplier or "", 1)
        return steps if multiplier == 1 else [*steps, ScaledUpdate(multiplier)]

    def _stretches(self, *rows: Sequence[Any]) -> list[Stretch]:
        """Call it once every linear layer is bound: a tape has a place for each."""
        stretches = []
        for sublayers in rows:
            parts = (part for sublayer in sublayers for part in vars(sublayer).values())
            own = {part.index for part in parts if isinstance(part, Linear)}
            gemms = [gemm if index in own else [] for index, gemm in enumerate(self._gemms)]
            stretches.append(Stretch(tuple(sublayers), PackedAdapters(gemms, with_dropout=True)))
        return stretches

    def _like(self) -> Tensor:
        dtypes = {tensor.dtype for tensor in self._frozen}
        if len(dtypes) > 1 or (self._frozen[0].is_cuda and dtypes != {torch.bfloat16}):
            raise Unfusable("it is not wholly in bfloat16: load it with dtype=torch.bfloat16")
        return self._layer.get_parameter(f"{self._parts.stream_norm.attribute}.weight")

    def _bypassed(self, path: str, *, with_children: bool = False) -> Any:
        module = self._layer.get_submodule(path)
        for name, own in module.named_modules(prefix=path) if with_children else [(path, module)]:
            if not isinstance(own, nn.ModuleDict | nn.ParameterDict) and is_observed(own):
                raise Unfusable(f"its {name} has a hook or a replaced forward")
        return module

    def _stock(self, path: str, class_name: str) -> Any:
        module = self._bypassed(path)
        if not self._family.defines(delta_net.stock_class(module), class_name):
            raise Unfusable(
                f"its {path} is a {type(module).__name__}, where transformers' own {class_name} "
                "was expected"
            )
        return module

    def _keep_frozen(self, path: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            raise Unfusable(f"its {path} is being trained, and only adapters can be")
        self._frozen.append(tensor)
        return tensor

    def _norm_before(self, part: declared.Attention | declared.GatedMLP) -> Norm | NoNorm:
        return self._norm(part.norm) if part.norm else NoNorm()

    def _norm(self, part: declared.Norm, prefix: str = "") -> Norm:
        path = prefix + part.attribute
        norm = Norm.of(self._stock(path, part.class_name), part.offset)
        self._keep_frozen(path, norm.weight)
        return norm

    def _linear(self, parent: str, names: Sequence[str]) -> Linear:
        paths = [f"{parent}.{name}" for name in names]
        layers = [self._bypassed(path, with_children=True) for path in paths]
        bases = [self._base(path, layer) for path, layer in zip(paths, layers, strict=True)]
        weights = [base.weight for base in bases]
        biases = [
            self._keep_frozen(f"{path}.bias", base.bias)
            for path, base in zip(paths, bases, strict=True)
            if base.bias is not None
        ]
        if not share_quantized_input(weights) or len(biases) not in (0, len(weights)):
            raise Unfusable(f"its {', '.join(names)} differ in quantization or bias")
        self._gemms.append(layers)
        return Linear(len(self._gemms) - 1, weights, biases)

    def _base(self, path: str, layer: Any) -> Any:
        """The frozen layer, under any adapters."""
        base = layer.base_layer if isinstance(layer, LoraLayer) else layer
        if isinstance(base, nn.Linear) and not isinstance(base.weight, FP8Tensor):
            raise Unfusable(f"its {path} is not FP8")
        for module in (layer, base):
            if type(module) not in self._linear_classes:
                raise Unfusable(f"its {path} is a {type(module).__name__}")
        if reason := why_not_packable(layer):
            raise Unfusable(reason)
        for lora in active_adapters(layer):
            if type(lora.dropout) not in (nn.Identity, nn.Dropout):
                raise Unfusable(f"the dropout of its {path} is a {type(lora.dropout).__name__}")
        return base
