"""transformers' experts on frozen FP8 stacks, and PEFT's adapters fused onto them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from fp8lora.interop import experts as stock
from fp8lora.interop.modules import attribute_set
from fp8lora.ops.backend import autocast, say_once
from fp8lora.ops.experts.op import experts, matrices_for
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.tensor import FP8Stack, quantize_stack


def install_stacks(module: Any, stacks: Mapping[str, FP8Stack]) -> None:
    """The module keeps its class, and its parameters their names and shapes."""
    for name, stack in stacks.items():
        setattr(module, name, nn.Parameter(stack, requires_grad=False))
    module.config = stock.Choice(experts_forward)


def matrices_of(stack: Tensor, parts: int) -> Iterable[Sequence[Tensor]]:
    """Each expert's, of which it has `parts`."""
    return (expert.chunk(parts) for expert in stack.detach())


def quantize_experts(module: Any, scaling: str, read: Callable[..., Any], **options: Any) -> None:
    """`read` is `matrices_of`, or one like it that fetches each expert from elsewhere."""
    stacks = {}
    for name, parts in stock.STACKS.items():
        weight = getattr(module, name)
        stacks[name] = quantize_stack(read(weight, parts), len(weight), scaling, **options)
    install_stacks(module, stacks)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    fp8lora_wrappers: Mapping[str, Any] | None = None,
) -> Tensor:
    """Our entry in transformers' experts interface."""
    x = autocast(hidden_states)
    inputs = x, top_k_index, top_k_weights
    stored = stock.stored_tensors(module)
    packed = PackedAdapters(stock.stack_gemms(fp8lora_wrappers or {}))
    adapters = matrices_for(stored, packed.pack_differentiably(x.dtype), x.dtype)
    if reason := stock.why_not_fused(module):
        say_once(f"a layer's experts are dequantized at every call, because {reason}.")
        return _dequantized_forward(module, inputs, adapters).to(hidden_states.dtype)
    return experts(*inputs, stored, adapters, stock.settings_of(module)).to(hidden_states.dtype)


def _dequantized_forward(module: Any, inputs: tuple[Tensor, ...], adapters: list[Tensor]) -> Tensor:
    with ExitStack() as replaced:
        for name, a, b in zip(stock.STACKS, adapters[::2], adapters[1::2], strict=True):
            weight = getattr(module, name).dequantize(a.dtype) + b @ a
            replaced.enter_context(attribute_set(module, name, weight))
        return stock.eager_forward(module, *inputs)


class ParamWrapper(lora.ParamWrapper):
    """Hands itself to the experts, where PEFT's would add a whole delta to every one of them.

    PEFT finds its wrappers by this name.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None):
            raise ValueError("adapters on experts cannot be mixed within a batch")
        wrappers = kwargs.pop("fp8lora_wrappers", {}) | {self.parameter_name: self}
        return self.base_layer(*args, fp8lora_wrappers=wrappers, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "Merging into FP8 experts in place would round most of the adapter away. "
            "Use fp8lora.save_merged(model, path, format='bf16')."
        )


def _is_pefts_own(module: Any) -> bool:
    return type(module) is lora.ParamWrapper and stock.has_fp8_experts(module.get_base_layer())


def adopt_wrapper(module: Any) -> None:
    if _is_pefts_own(module):
        module.__class__ = ParamWrapper  # it adds no state


def adopt_while_compiling(model: nn.Module, inputs: Any = None) -> None:
    """A hook. Unlike its linear layers, PEFT's own wrappers cannot run on FP8 at all."""
    if torch.compiler.is_compiling() and any(_is_pefts_own(m) for m in model.modules()):
        _adopt_all(model)


@torch.compiler.disable
def _adopt_all(model: nn.Module) -> None:
    model.apply(adopt_wrapper)
