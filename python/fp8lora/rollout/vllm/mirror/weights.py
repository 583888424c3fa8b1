"""The trainer's tensors, grouped and named as vLLM's models expect them. No weight is copied."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional

from fp8lora.interop.experts import adapted_weight, has_fp8_experts, unwrap
from fp8lora.models.multimodal import text_model_name
from fp8lora.models.selection import is_linear_in_name_only
from fp8lora.ops.projection import Adapter
from fp8lora.rollout.vllm.adapter import AdapterBuffers
from fp8lora.rollout.vllm.mirror.experts import SharedExperts
from fp8lora.runtime.storage import join_weights
from fp8lora.tensor import FP8Tensor


def alias(tensor: Tensor | None) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False)


class Matmul(nn.Module):
    """One weight, FP8 or not, with its bias and adapter buffers."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        adapter: Adapter | None,
        activations: str,
    ) -> None:
        super().__init__()
        self.bias = alias(bias)
        self.lora_a, self.lora_b = map(alias, adapter[:2] if adapter else (None, None))
        self.activations = activations
        self.block_size: tuple[int, ...] | None = None
        self.activation_bound: float | None = None
        if isinstance(weight, FP8Tensor):
            self.block_size, self.activation_bound = weight.block_size, weight.activation_bound
            self.scale = alias(weight.scale)
            weight = weight.qdata
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.block_size is not None:
            return torch.ops.fp8lora.linear(
                x,
                self.weight,
                self.scale,
                self.block_size,
                self.bias,
                self.lora_a,
                self.lora_b,
                activations=self.activations,
                activation_bound=self.activation_bound,
            )
        y = functional.linear(x, self.weight, self.bias)
        if self.lora_a is None or self.lora_b is None:
            return y
        reduced = functional.linear(x.to(self.lora_a.dtype), self.lora_a)  # a router may be fp32
        return y + functional.linear(reduced, self.lora_b)

    def extra_repr(self) -> str:
        """Everything that a compiled graph bakes in: vLLM's compile cache is keyed on it."""
        tensors = {name: (p.dtype, p.shape, p.stride()) for name, p in self.named_parameters()}
        return f"{tensors}, {self.block_size}, {self.activations}, {self.activation_bound}"


class SharedLinear(nn.Module):
    """One of vLLM's linear layers: a single matmul where the weights lie next to each other."""

    def __init__(self, layers: Sequence[Any], adapters: AdapterBuffers, activations: str) -> None:
        super().__init__()
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        self.widths = [weight.shape[0] for weight in weights]
        self.shape = sum(self.widths), weights[0].shape[1]
        joined = None
        are_alike = len({bias is None for bias in biases}) == 1
        if len(layers) > 1 and are_alike and all(isinstance(w, FP8Tensor) for w in weights):
            joined = join_weights(weights)
        if joined is None:
            parts = [
                Matmul(weight, bias, adapters.allocate([layer]), activations)
                for layer, weight, bias in zip(layers, weights, biases, strict=True)
            ]
        else:
            bias = None if biases[0] is None else torch.cat(biases)
            parts = [Matmul(joined, bias, adapters.allocate(layers), activations)]
        self.parts = nn.ModuleList(parts)

    @property
    def weight(self) -> Tensor:
        """Some of transformers' layers read an unquantized one's dtype."""
        part: Any = self.parts[0]
        if len(self.parts) > 1 or part.block_size:
            raise AttributeError("weight")
        return part.weight

    def forward(self, x: Tensor) -> Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def text_parts(model: Any) -> tuple[str, str]:
    """What a text-only class calls its decoder and its head."""
    if text_model_name(model):
        return "model", "lm_head"
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_decoder()], names[model.get_output_embeddings()]


class SharedWeights:
    """The text model's `projections`, `experts` and other `tensors`, named as in a text-only class.

    Args:
        stacked: The sibling layers that run as one, by the name of that one.
        model_class: vLLM's class that they are for.
    """

    def __init__(
        self,
        model: PeftModel,
        activations: str,
        stacked: Mapping[str, Sequence[str]],
        model_class: Any = None,
    ) -> None:
        embeddings = model.get_input_embeddings().weight
        self.dtype, self.device = embeddings.dtype, embeddings.device
        self.model_class = model_class
        self.adapters = AdapterBuffers(self.dtype)
        self.projections: dict[str, SharedLinear] = {}
        self.tensors: dict[str, Tensor] = {}
        self.experts: dict[str, SharedExperts] = {}
        self.stacked, self._activations = stacked, activations
        base = model.get_base_model()
        if text_model_name(base):
            self._collect(base.get_decoder(), "model.")
            self._add("lm_head", [base.get_output_embeddings()])
        else:
            self._collect(base, "")

    @property
    def waits_for_device(self) -> bool:
        return any(layer.waits_for_device for layer in self.experts.values())

    def _add(self, name: str, layers: Sequence[Any]) -> None:
        self.projections[name] = SharedLinear(layers, self.adapters, self._activations)

    def _collect_router(self, router: nn.Module, wrappers: Mapping[str, Any], prefix: str) -> None:
        """It is small, so its adapter is merged into a copy, as PEFT does at every call."""
        self._collect(router, prefix)
        merged = self.adapters.follow(
            list(wrappers.values()), lambda: list(map(adapted_weight, wrappers.values()))
        )
        self.tensors |= {prefix + name: t for name, t in zip(wrappers, merged, strict=True)}

    def _collect(self, module: nn.Module, prefix: str) -> None:
        self.tensors |= {prefix + name: p for name, p in module.named_parameters(recurse=False)}
        linears = {}
        for name, child in module.named_children():
            inner, wrappers = unwrap(child)
            is_linear = isinstance(child, nn.Linear | BaseTunerLayer)
            if has_fp8_experts(inner):
                shared = SharedExperts(inner, wrappers, self.adapters, self._activations)
                self.experts[prefix + name] = shared
            elif wrappers:
                self._collect_router(inner, wrappers, f"{prefix}{name}.")
            elif is_linear and not is_linear_in_name_only(child):
                linears[name] = child
            else:
                self._collect(child, f"{prefix}{name}.")
        for name, parts in self.stacked.items():
            if linears.keys() >= set(parts):
                self._add(prefix + name, [linears.pop(part) for part in parts])
        for name, layer in linears.items():
            self._add(prefix + name, [layer])
