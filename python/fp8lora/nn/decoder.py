"""Runs a stock transformers decoder layer on its plan, leaving its modules in place."""

import functools
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from peft.tuners import lora
from torch import Tensor, nn

from fp8lora.interop.attention import with_any_rounding
from fp8lora.interop.checkpointing import CHECKPOINT, DefersCheckpointing
from fp8lora.interop.modules import ReplacedForward, Snapshot
from fp8lora.models import FAMILIES, Family
from fp8lora.nn.experts import ParamWrapper
from fp8lora.nn.linear import FP8Linear, FP8LoRALinear, SplitLoRALinear, adopt
from fp8lora.nn.norm import final_norm_forward
from fp8lora.ops.backend import say_once
from fp8lora.parallel.ranks import ranks_of
from fp8lora.runtime.bind import bind
from fp8lora.runtime.bypass import Bypass, Unfusable
from fp8lora.runtime.context import Options, TrainerContext
from fp8lora.runtime.feed_forward.layer_inputs import LayerInputs
from fp8lora.runtime.plan import Plan, why_not_like
from fp8lora.runtime.streams import LastGate
from fp8lora.runtime.sublayer import total

_BYPASSED = FP8Linear, FP8LoRALinear, SplitLoRALinear, lora.Linear, ParamWrapper, lora.ParamWrapper


class _Binding(NamedTuple):
    snapshot: Snapshot
    plan: Plan | str  # or why there is none


# Kept outside the layers, so that a copy of one never runs on the original's tensors.
_bindings: WeakKeyDictionary[nn.Module, _Binding] = WeakKeyDictionary()


class FusedLayer(DefersCheckpointing, nn.Module):
    """Mixed into a declared layer's class. transformers checkpoints a class's `forward` only."""

    _family: ClassVar[Family]
    _stock: ClassVar[type]

    def plan(self) -> Plan | str:
        """The plan for the layer as it is now, or why it has to run its own modules."""
        binding = _bindings.get(self)
        if binding is None or not binding.snapshot.is_current():
            plan = self.new_plan()
            binding = _bindings[self] = _Binding(Snapshot(self), plan)
        return binding.plan

    def new_plan(self, activations: str | None = None) -> Plan | str:
        """The same, with `activations` in the place of the weights' own mode."""
        self.apply(adopt)  # for the linear layers that a plan leaves to themselves
        try:
            return bind(self, self._family, Bypass(self, self._family, _BYPASSED, activations))
        except Unfusable as reason:
            return str(reason)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        checkpoint = kwargs.pop(CHECKPOINT, None)
        if not torch.compiler.is_compiling():  # the compiler fuses the stock layer by itself
            x, plan = hidden_states, self.plan()
            others = args[1:] if self._family.layer_inputs else args
            reason = plan if isinstance(plan, str) else _why_not(plan, x, others, kwargs)
            if isinstance(plan, Plan) and reason is None:
                own = args[0] if args else kwargs.pop("per_layer_input", None)
                own = None if own is None else own.flatten(0, 1)
                context = TrainerContext(x.shape[0], kwargs, checkpoint, own)
                return total(plan.forward(x.flatten(0, 1), context)).view_as(x)
            if ranks_of(self):
                _refuse_to_run_unfused(reason)
            say_once(f"a decoder layer runs unfused, and slower, because {reason}.")
        elif ranks_of(self):
            _refuse_to_run_unfused("it is being compiled")
        kwargs = with_any_rounding(self, kwargs)
        if checkpoint:
            return checkpoint(functools.partial(super().forward, **kwargs), hidden_states, *args)
        return super().forward(hidden_states, *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        _bindings.pop(self, None)  # or `.cpu()` would leave the plan's tensors on the GPU
        return super()._apply(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty_layer, (self._stock, self._family.model_type), self.__getstate__()


@torch.compiler.disable
def _refuse_to_run_unfused(reason: str | None) -> None:
    """A split layer's own modules would leave out the other ranks' parts."""
    raise ValueError(
        f"with tensor_parallel_size a layer must run fused, and one cannot because {reason}"
    )


def _why_not(plan: Plan, x: Tensor, args: tuple, kwargs: Options) -> str | None:
    if args or kwargs.get("position_embeddings") is None:
        return "it is not given position_embeddings and the rest by keyword"
    return plan.why_not(x) or plan.mixer.why_not(x, kwargs)


@functools.cache
def fused_class(stock: type, model_type: str) -> type[FusedLayer]:
    """It keeps the stock name, by which FSDP and accelerate find the layers to wrap."""
    members = {"_family": FAMILIES[model_type], "_stock": stock, "__module__": __name__}
    return type(stock.__name__, (FusedLayer, stock), members)


def _empty_layer(stock: type, model_type: str) -> FusedLayer:
    """Pickle cannot find a class that was made at run time, so it calls this."""
    return object.__new__(fused_class(stock, model_type))


def fuse_decoder(decoder: Any, family: Family) -> None:
    """Puts its parts that lie outside the layers on the kernels that the sampler runs."""
    if (norm := family.stock_final_norm(decoder)) and "forward" not in vars(decoder.norm):
        forward = functools.partial(final_norm_forward, offset=norm.offset)
        decoder.norm.forward = ReplacedForward(decoder.norm, forward)
    if (gate := family.stock_last_gate(decoder)) and "forward" not in vars(gate):
        mix = functools.partial(_mix_streams, family_name=family.model_type)
        gate.forward = ReplacedForward(gate, mix)
    if family.layer_inputs:
        project = functools.partial(_project_layer_inputs, family_name=family.model_type)
        decoder.project_per_layer_inputs = ReplacedForward(decoder, project)


def last_gate_of(gate: Any, family: Family, activations: str | None = None) -> LastGate | str:
    """Its plan, or why it has none."""
    assert family.layer and family.layer.streams
    bypass = Bypass(gate, family, _BYPASSED, activations)
    try:
        return LastGate(bypass, family.layer.streams, gate.hc_count)
    except Unfusable as reason:
        return str(reason)


def _mix_streams(gate: Any, hyper_input: Tensor, *, family_name: str) -> Tensor:
    """Stands in for the stock gate's `forward`."""
    if not torch.compiler.is_compiling():
        x, plan = hyper_input, last_gate_of(gate, FAMILIES[family_name])
        if isinstance(plan, LastGate) and not why_not_like(x, plan.norm.weight):
            return plan.forward(x.flatten(0, -2), TrainerContext(1, {})).unflatten(0, x.shape[:-1])
    return type(gate).forward(gate, hyper_input)


def layer_inputs_of(
    decoder: Any, family: Family, activations: str | None = None
) -> LayerInputs | str | None:
    """If it has any: their plan, or why they have none."""
    part = family.layer_inputs
    if part is None or not hasattr(decoder, part.table):
        return None
    try:
        return LayerInputs(Bypass(decoder, family, _BYPASSED, activations), part, decoder)
    except Unfusable as reason:
        return str(reason)


def _project_layer_inputs(
    decoder: Any, inputs_embeds: Tensor, per_layer_inputs: Tensor | None = None, *, family_name: str
) -> Tensor:
    """Stands in for the stock method. It runs once in a pass, so it is bound each time."""
    x, looked_up = inputs_embeds, per_layer_inputs
    if looked_up is not None and not torch.compiler.is_compiling():
        plan = layer_inputs_of(decoder, FAMILIES[family_name])
        if isinstance(plan, LayerInputs) and not why_not_like(x, plan.norm.weight):
            rows = x.flatten(0, -2), looked_up.flatten(0, -3)
            return plan.forward(*rows, TrainerContext(1, {})).view_as(looked_up)
    return type(decoder).project_per_layer_inputs(decoder, x, looked_up)
