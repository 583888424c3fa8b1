"""The trainer's tensors, grouped and named as vLLM's models expect them. No weight is copied."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional

from fp8lora.models import FAMILIES
from fp8lora.ops.projection import Adapter
from fp8lora.rollout.vllm.adapter import AdapterBuffers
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
        return y + functional.linear(functional.linear(x, self.lora_a), self.lora_b)

    def extra_repr(self) -> str:
        """Everything that a compiled graph bakes in: vLLM's compile cache is keyed on it."""
        tensors = {name: (p.dtype, p.shape, p.stride()) for name, p in self.named_parameters()}
        return f"{tensors}, {self.block_size}, {self.activations}, {self.activation_bound}"


class SharedLinear(nn.Module):
    """One of vLLM's linear layers: a single matmul where the weights lie next to each other."""

    def __init__(self, layers: Sequence[Any], adapters: AdapterBuffers, activations: str) -> None:
        super().__init__()
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        joined = None
        if len(layers) > 1 and all(isinstance(weight, FP8Tensor) for weight in weights):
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

    def forward(self, x: Tensor) -> Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class SharedWeights:
    """`projections` and the other `tensors` (embeddings, norms), by their names in vLLM's model."""

    def __init__(self, model: PeftModel, activations: str) -> None:
        embeddings = model.get_input_embeddings().weight
        self.dtype, self.device = embeddings.dtype, embeddings.device
        self.adapters = AdapterBuffers(self.dtype)
        self.projections: dict[str, SharedLinear] = {}
        self.tensors: dict[str, Tensor] = {}
        layer = FAMILIES[model.config.model_type].layer
        assert layer is not None
        self._stacked = {"qkv_proj": layer.mixer.qkv, "gate_up_proj": layer.feed_forward.gate_up}
        self._collect(model.get_base_model(), "", activations)

    def _collect(self, module: nn.Module, prefix: str, activations: str) -> None:
        self.tensors |= {prefix + name: p for name, p in module.named_parameters(recurse=False)}
        linears = {}
        for name, child in module.named_children():
            if isinstance(child, nn.Linear | BaseTunerLayer):
                linears[name] = child
            else:
                self._collect(child, f"{prefix}{name}.", activations)
        groups = {
            name: parts for name, parts in self._stacked.items() if linears.keys() >= set(parts)
        }
        stacked = set(itertools.chain(*groups.values()))
        alone = {name: (name,) for name in linears if name not in stacked}
        for name, parts in (groups | alone).items():
            layers = [linears[part] for part in parts]
            self.projections[prefix + name] = SharedLinear(layers, self.adapters, activations)
