"""From a layer and its declaration to a plan, or to the reason why there can be none."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8lora.interop.experts import ACTIVATIONS
from fp8lora.interop.modules import recorder
from fp8lora.models import family as declared
from fp8lora.ops.elementwise.fused_reference import Activation
from fp8lora.parallel.ranks import ranks_of
from fp8lora.runtime.bypass import Bypass, Unfusable
from fp8lora.runtime.feed_forward.layer_inputs import LayerInputUpdate
from fp8lora.runtime.feed_forward.mixture import Mixture, SharedExpert
from fp8lora.runtime.feed_forward.mlp import Gated, GatedMLP
from fp8lora.runtime.feed_forward.router import Router
from fp8lora.runtime.feed_forward.side_by_side import SideBySide
from fp8lora.runtime.mixers.attention import AttentionMixer
from fp8lora.runtime.mixers.delta_net import DeltaNetMixer
from fp8lora.runtime.mixers.indexed_attention import IndexedAttentionMixer
from fp8lora.runtime.n_grams import NGrams
from fp8lora.runtime.parts import Linear, NoNorm, Norm
from fp8lora.runtime.plan import Mixer, Plan
from fp8lora.runtime.streams import GatedStreams
from fp8lora.runtime.sublayer import Sublayer
from fp8lora.runtime.update import NormedUpdate, ScaledUpdate, SummedUpdate, UpdateAlone


def bind(layer: nn.Module, family: declared.Family, bypass: Bypass) -> Plan:
    assert family.layer is not None
    return _Binder(layer, family.layer, bypass).plan(family)


class _Binder:
    def __init__(self, layer: nn.Module, parts: declared.Layer, bypass: Bypass) -> None:
        self._layer, self._parts, self._bypass = layer, parts, bypass
        self._ranks = ranks_of(layer)
        self._summed: list[Any] = [SummedUpdate(self._ranks)] if self._ranks else []

    def plan(self, family: declared.Family) -> Plan:
        mixer, inputs, update = self._mixer(family), family.layer_inputs, None
        if inputs and hasattr(self._layer, inputs.gate):
            update = LayerInputUpdate(self._bypass, inputs)
        scale = getattr(self._layer, self._parts.scale) if self._parts.scale else None
        if self._ranks:
            self._check_split(mixer)
        streams = self._streams(family, mixer)
        return Plan(mixer, update, scale, self._bypass.gemms, self._like(), streams)

    def _streams(self, family: declared.Family, mixer: Mixer) -> GatedStreams | None:
        if (part := self._parts.streams) is None:
            return None
        own = family.n_grams
        n_grams = NGrams(self._bypass, own) if own and getattr(self._layer, own.attribute) else None
        return GatedStreams(self._bypass, part, mixer.forward, self._feed_forward(), n_grams)

    def _check_split(self, mixer: Mixer) -> None:
        """Whatever a plan leaves to autograd would get only this rank's part of its gradient."""
        if mixer.shortfall:
            raise Unfusable(mixer.shortfall)
        for name, weight in self._layer.named_parameters():
            if weight.requires_grad and ".lora_" not in name:
                raise Unfusable(f"its {name} requires a gradient")

    def _mixer(self, family: declared.Family) -> Mixer:
        norm = self._norm_before(self._parts.mixer)
        if family.delta_net and hasattr(self._layer, family.delta_net.attribute):
            return DeltaNetMixer(self._bypass, family.delta_net, norm, self._after_mixer)
        kind = IndexedAttentionMixer if family.indexed_attention else AttentionMixer
        return kind(self._bypass, self._parts.mixer, norm, self._after_mixer)

    def _after_mixer(self) -> list[Sublayer]:
        for name in self._parts.dropouts:
            dropout = self._bypass.module(name)
            if type(dropout) is not nn.Dropout or (dropout.training and dropout.p):
                raise Unfusable(f"its {name} drops values out")
        rest = [UpdateAlone()] if self._parts.streams else self._feed_forward()
        return [*self._summed, *self._on_update(self._parts.mixer.norm_after), *rest]

    def _feed_forward(self) -> list[Sublayer]:
        part = self._parts.feed_forward
        if isinstance(part, declared.Mixture) and not hasattr(
            self._layer.get_submodule(part.attribute), part.experts
        ):
            part = declared.GatedMLP(part.dense_class or part.class_name, part.norm)
        if isinstance(part, declared.Mixture):
            return [self._mixture(part), *self._summed, *self._on_update(None)]
        mlp = GatedMLP(*self._gated(part), self._norm_before(part), bool(part.norm_after))
        return [*self._with_any_experts(mlp), *self._on_update(part.norm_after)]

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
        settings = module.top_k, part.is_normalized(module), recorder(module)
        router = Router(linear, *settings, ranks=self._ranks)
        if own := part.shared:
            mlp = declared.GatedMLP(own.class_name, None, attribute=f"{block}.{own.attribute}")
            gate = bypass.narrow_linear(block, [own.gate])
            shared = SharedExpert(Gated(*self._gated(mlp)), gate)
        stacks = bypass.stacks(f"{block}.{part.experts}")
        return Mixture(self._norm_before(part), router, stacks, shared)

    def _with_any_experts(self, mlp: GatedMLP) -> list[Sublayer]:
        bypass, part = self._bypass, self._parts.experts_beside
        if part is None or not hasattr(self._layer, part.experts):
            return [mlp, *self._summed]
        module, prefix = bypass.stock(part.router, part.router_class), f"{part.router}."
        weight, expert_scales = (
            bypass.keep_frozen(prefix + name, getattr(module, name))
            for name in ("scale", "per_expert_scale")
        )
        record = recorder(module)
        norm = bypass.unweighted_norm(replace(part.norm, attribute="norm"), prefix, weight)
        router = Router(
            bypass.narrow_linear(part.router, ["proj"]),
            module.config.top_k_experts,
            is_normalized=True,
            record=(lambda logits: record(logits.softmax(-1))) if record else None,
            norm=self._opening(norm),
            logit_scale=module.scalar_root_size,
            expert_scales=expert_scales,
            ranks=self._ranks,
        )
        stacks, norm = bypass.stacks(part.experts), self._opening(bypass.norm(part.norm))
        experts = Mixture(norm, router, stacks, None, is_normed_after=True)
        first = [mlp, *self._summed, NormedUpdate(bypass.norm(part.after_mlp))]
        second = [experts, *self._summed, NormedUpdate(bypass.norm(part.after_experts))]
        return [SideBySide(first, second)]

    def _on_update(self, norm: declared.Norm | None) -> list[Any]:
        steps: list[Any] = [NormedUpdate(self._bypass.norm(norm))] if norm else []
        multiplier = getattr(self._layer, self._parts.multiplier or "", 1)
        return steps if multiplier == 1 else [*steps, ScaledUpdate(multiplier)]

    def _like(self) -> Tensor:
        dtypes = {tensor.dtype for tensor in self._bypass.frozen}
        if len(dtypes) > 1 or (self._bypass.frozen[0].is_cuda and dtypes != {torch.bfloat16}):
            raise Unfusable("it is not wholly in bfloat16: load it with dtype=torch.bfloat16")
        return self._layer.get_parameter(f"{self._parts.stream_norm.attribute}.weight")

    def _norm_before(
        self, part: declared.Attention | declared.GatedMLP | declared.Mixture
    ) -> Norm | NoNorm:
        if part.norm is None and self._ranks:
            raise Unfusable(f"its {part.attribute} is split, and has no norm before it")
        return self._opening(self._bypass.norm(part.norm)) if part.norm else NoNorm()

    def _opening(self, norm: Norm) -> Norm:
        return norm._replace(readers=self._ranks)
