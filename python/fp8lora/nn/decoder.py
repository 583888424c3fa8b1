"""Runs a stock transformers decoder layer on its plan, leaving its modules in place."""

import functools
from operator import call
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from peft.tuners import lora
from torch import Tensor, nn

from fp8lora.interop.checkpointing import CHECKPOINT, DefersCheckpointing
from fp8lora.interop.modules import Snapshot
from fp8lora.models import FAMILIES, Family
from fp8lora.nn.experts import ParamWrapper
from fp8lora.nn.linear import FP8Linear, FP8LoRALinear, adopt
from fp8lora.ops.backend import say_once
from fp8lora.runtime.bind import bind
from fp8lora.runtime.bypass import Unfusable
from fp8lora.runtime.plan import Options, Plan

_BYPASSED = FP8Linear, FP8LoRALinear, lora.Linear, ParamWrapper, lora.ParamWrapper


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
            self.apply(adopt)  # for the linear layers that a plan leaves to themselves
            plan: Plan | str
            try:
                plan = bind(self, self._family, _BYPASSED)
            except Unfusable as reason:
                plan = str(reason)
            binding = _bindings[self] = _Binding(Snapshot(self), plan)
        return binding.plan

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        checkpoint = kwargs.pop(CHECKPOINT, None)
        if not torch.compiler.is_compiling():  # the compiler fuses the stock layer by itself
            plan, layer = self.plan(), self._family.layer
            assert layer is not None
            others = args[1:] if layer.argument else args
            reason = (
                plan if isinstance(plan, str) else _why_not(plan, hidden_states, others, kwargs)
            )
            if isinstance(plan, Plan) and reason is None:
                if (ending := layer.ending) is None:
                    return plan.forward(hidden_states, kwargs, checkpoint)
                argument = args[0] if args else kwargs.pop(layer.argument or "", None)
                whole = functools.partial(self._with_ending, plan, ending, kwargs)
                return (checkpoint or call)(whole, hidden_states, argument)
            say_once(f"a decoder layer runs unfused, and slower, because {reason}.")
        if checkpoint:
            return checkpoint(functools.partial(super().forward, **kwargs), hidden_states, *args)
        return super().forward(hidden_states, *args, **kwargs)

    def _with_ending(
        self, plan: Plan, ending: Any, options: Options, x: Tensor, argument: Any
    ) -> Tensor:
        return ending(self, plan.forward(x, dict(options)), argument)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        _bindings.pop(self, None)  # or `.cpu()` would leave the plan's tensors on the GPU
        return super()._apply(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty_layer, (self._stock, self._family.model_type), self.__getstate__()


def _why_not(plan: Plan, x: Tensor, args: tuple, kwargs: Options) -> str | None:
    if args or kwargs.get("position_embeddings") is None:
        return "it is not given position_embeddings and the rest by keyword"
    config = getattr(plan.mixer, "config", None)  # a delta net has none
    if kwargs.get("output_attentions", config and config.output_attentions):
        return "output_attentions is set"
    return plan.why_not(x, kwargs)


@functools.cache
def fused_class(stock: type, model_type: str) -> type[FusedLayer]:
    """It keeps the stock name, by which FSDP and accelerate find the layers to wrap."""
    members = {"_family": FAMILIES[model_type], "_stock": stock, "__module__": __name__}
    return type(stock.__name__, (FusedLayer, stock), members)


def _empty_layer(stock: type, model_type: str) -> FusedLayer:
    """Pickle cannot find a class that was made at run time, so it calls this."""
    return object.__new__(fused_class(stock, model_type))
