"""From a layer and its declaration to a plan, or to the reason why there can be none."""

from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fp8lora.interop.delta_rule import SMALL_GATES, qkv_widths
from fp8lora.interop.experts import ACTIVATIONS
from fp8lora.interop.modules import recorder
from fp8lora.models import family as declared
from fp8lora.ops.backend import say_once
from fp8lora.ops.elementwise.fused_reference import Activation
from fp8lora.ops.elementwise.output_gate import OutputGate
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.runtime.bypass import Bypass, Unfusable
from fp8lora.runtime.feed_forward.mixture import Mixture, SharedExpert, Stacks
from fp8lora.runtime.feed_forward.mlp import Gated, GatedMLP
from fp8lora.runtime.feed_forward.router import Router
from fp8lora.runtime.mixers.attention import AttentionInput
from fp8lora.runtime.mixers.delta_net import DeltaNetInput
from fp8lora.runtime.mixers.ends import MixerOutput, StockInput, StockOutput
from fp8lora.runtime.parts import Linear, NarrowLinear, NoNorm, Norm
from fp8lora.runtime.plan import AttentionPlan, DeltaNetPlan, Plan, Stretch
from fp8lora.runtime.sublayer import Sublayer
from fp8lora.runtime.update import NormedUpdate, ScaledUpdate


def bind(layer: nn.Module, family: declared.Family, linear_classes: Sequence[type]) -> Plan:
    """`linear_classes` are the plain and LoRA layers whose `forward` a projection can stand for."""
    assert family.layer is not None
    if reason := family.layer.obstacle(layer):
        raise Unfusable(reason)
    binder = _Binder(layer, family.layer, Bypass(layer, family, linear_classes))
    if family.delta_net and hasattr(layer, family.delta_net.attribute):
        return binder.delta_net_plan(family.delta_net)
    return binder.stock_mixer_plan() if family.layer.mixer.runs_itself else binder.attention_plan()


class _Binder:
    def __init__(self, layer: nn.Module, parts: declared.Layer, bypass: Bypass) -> None:
        self._layer, self._parts, self._bypass = layer, parts, bypass

    def attention_plan(self) -> AttentionPlan:
        part = self._parts.mixer
        module = self._bypass.stock(part.attribute, part.class_name)
        q_norm = k_norm = None
        if part.head_norms:
            q_norm, k_norm = (
                self._bypass.norm(norm, f"{part.attribute}.") for norm in part.head_norms
            )
            if q_norm.eps != k_norm.eps:
                raise Unfusable("its query and key norms differ in epsilon")
        qkv = self._bypass.linear(part.attribute, part.qkv)
        output = MixerOutput(
            self._bypass.linear(part.attribute, [part.output]),
            OutputGate() if part.has_gates else None,
        )
        heads = getattr(module, part.output).in_features // module.head_dim, module.head_dim
        options = bool(part.has_rotary(module)), part.has_gates
        entry = AttentionInput(self._norm_before(part), qkv, *heads, q_norm, k_norm, *options)
        before, after = self._stretches([entry], [output, *self._after_mixer()])
        whole = PackedAdapters(self._bypass.gemms, with_dropout=True)
        return AttentionPlan(
            module,
            before,
            after,
            self._like(),
            entry,
            part.window,
            part.query_scale,
            self._bypass.gemms,
            whole,
        )

    def stock_mixer_plan(self) -> Plan:
        part = self._parts.mixer
        ends = [StockInput(self._norm_before(part))], [StockOutput(), *self._after_mixer()]
        before, after = self._stretches(*ends)
        return Plan(self._layer.get_submodule(part.attribute), before, after, self._like())

    def delta_net_plan(self, part: declared.DeltaNet) -> DeltaNetPlan:
        net = self._bypass.stock(part.attribute, part.class_name)
        convolution = self._bypass.module(f"{part.attribute}.conv1d")
        is_plain = type(convolution) is nn.Conv1d and convolution.bias is None
        if not is_plain or net.activation != "silu":
            raise Unfusable(f"its {part.attribute}.conv1d is not a plain convolution with a SiLU")
        taps = self._bypass.keep_frozen(f"{part.attribute}.conv1d", convolution.weight)
        norm, rest = self._norm_before(self._parts.mixer), self._after_mixer()
        qkv_gates = self._bypass.linear(part.attribute, part.qkv_gates)
        try:
            small_gates, shortfall = self._bypass.narrow_linear(part.attribute, SMALL_GATES), None
        except Unfusable as reason:
            small_gates, shortfall = None, f"the small gates run unfused because {reason}"
            say_once(f"a delta net is slower: {shortfall}.")
        entry = DeltaNetInput(norm, qkv_gates, small_gates, taps, qkv_widths(net), net.head_v_dim)
        weight, eps, _ = self._bypass.norm(part.gated_norm, f"{part.attribute}.")
        output = MixerOutput(
            self._bypass.linear(part.attribute, [part.output]),
            OutputGate(weight, eps, is_silu=True),
        )
        before, after, before_rule, after_rule = self._stretches(
            [StockInput(norm)], [StockOutput(), *rest], [entry], [output, *rest]
        )
        return DeltaNetPlan(
            net, before, after, self._like(), entry, before_rule.adapters, after_rule, shortfall
        )

    def _after_mixer(self) -> list[Sublayer]:
        for name in self._parts.dropouts:
            dropout = self._bypass.module(name)
            if type(dropout) is not nn.Dropout or (dropout.training and dropout.p):
                raise Unfusable(f"its {name} drops values out")
        part = self._parts.feed_forward
        if isinstance(part, declared.Mixture) and not hasattr(
            self._layer.get_submodule(part.attribute), part.experts
        ):
            part = declared.GatedMLP(part.dense_class or part.class_name, part.norm)
        if isinstance(part, declared.Mixture):
            ending = [self._mixture(part), *self._on_update(None)]
        else:
            mlp = GatedMLP(*self._gated(part), self._norm_before(part), bool(part.norm_after))
            ending = [mlp, *self._on_update(part.norm_after)]
        return [*self._on_update(self._parts.mixer.norm_after), *ending]

    def _gated(self, part: declared.GatedMLP) -> tuple[Linear, Activation, Linear]:
        self._bypass.stock(part.attribute, part.class_name)
        kind = type(self._bypass.module(f"{part.attribute}.{part.activation}"))
        if kind not in ACTIVATIONS:
            raise Unfusable(f"its activation is a {kind.__name__}, not SiLU or GELU's tanh form")
        gate_up = self._bypass.linear(part.attribute, part.gate_up)
        return gate_up, ACTIVATIONS[kind], self._bypass.linear(part.attribute, [part.down])

    def _mixture(self, part: declared.Mixture) -> Mixture:
        bypass, block, shared = self._bypass, part.attribute, None
        bypass.stock(block, part.class_name)
        module = bypass.stock(f"{block}.{part.router}", part.router_class, unwraps=True)
        linear = bypass.narrow_linear(block, [part.router], type(module))
        router = Router(linear, module.top_k, part.is_normalized(module), recorder(module))
        if own := part.shared:
            mlp = declared.GatedMLP(own.class_name, None, attribute=f"{block}.{own.attribute}")
            gate = bypass.narrow_linear(block, [own.gate])
            shared = SharedExpert(Gated(*self._gated(mlp)), gate)
        stacks = bypass.stacks(f"{block}.{part.experts}")
        return Mixture(bypass.norm(part.norm), router, stacks, shared)

    def _on_update(self, norm: declared.Norm | None) -> list[Any]:
        steps: list[Any] = [NormedUpdate(self._bypass.norm(norm))] if norm else []
        multiplier = getattr(self._layer, self._parts.multiplier or "", 1)
        return steps if multiplier == 1 else [*steps, ScaledUpdate(multiplier)]

    def _stretches(self, *rows: Sequence[Any]) -> list[Stretch]:
        """Call it once every linear layer is bound: a tape has a place for each."""
        stretches = []
        for sublayers in rows:
            own = {index for sublayer in sublayers for index in _places(sublayer)}
            gemms = [gemm if index in own else [] for index, gemm in enumerate(self._bypass.gemms)]
            stretches.append(Stretch(tuple(sublayers), PackedAdapters(gemms, with_dropout=True)))
        return stretches

    def _like(self) -> Tensor:
        dtypes = {tensor.dtype for tensor in self._bypass.frozen}
        if len(dtypes) > 1 or (self._bypass.frozen[0].is_cuda and dtypes != {torch.bfloat16}):
            raise Unfusable("it is not wholly in bfloat16: load it with dtype=torch.bfloat16")
        return self._layer.get_parameter(f"{self._parts.stream_norm.attribute}.weight")

    def _norm_before(self, part: declared.Attention | declared.GatedMLP) -> Norm | NoNorm:
        return self._bypass.norm(part.norm) if part.norm else NoNorm()


def _places(part: Any) -> Iterator[int]:
    """On a tape, of all that a sublayer is made of."""
    if isinstance(part, Linear | NarrowLinear):
        yield part.index
    elif isinstance(part, Stacks):
        yield from part.indices
    elif is_dataclass(part):
        yield from chain.from_iterable(map(_places, vars(part).values()))
