"""A layer's experts for the sampler: the trainer's stacks, and buffers for their adapters."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8lora.nn.experts import adapters_of, operands
from fp8lora.ops import grouped
from fp8lora.ops.experts import experts
from fp8lora.ops.projection import Stored
from fp8lora.rollout.vllm.adapter import AdapterBuffers


def _frozen(tensors: list[Tensor]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(t.detach(), requires_grad=False) for t in tensors)


class SharedExperts(nn.Module):
    """Takes the place of transformers' module."""

    def __init__(
        self, module: Any, wrappers: Mapping[str, Any], buffers: AdapterBuffers, activations: str
    ) -> None:
        super().__init__()
        stored, settings = operands(module)
        self.stored, self.settings = _frozen(stored), settings._replace(activations=activations)
        read = partial(adapters_of, module, wrappers, buffers.dtype)
        self.adapters = _frozen(buffers.follow(list(wrappers.values()), read))

    @property
    def waits_for_device(self) -> bool:
        """If so, no CUDA graph can hold it."""
        blocks, is_fp8 = self.settings[:2], self.settings.activations == "fp8"
        stacks = map(Stored, list(self.stored)[::2], list(self.stored)[1::2], blocks)
        is_grouped = all(grouped.has_kernel(stack, is_fp8, backward=False) for stack in stacks)
        return not is_grouped or self.adapters[0].dtype != torch.bfloat16

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tensors = list(self.stored), list(self.adapters)
        return experts(hidden_states, top_k_index, top_k_weights, *tensors, self.settings)

    def extra_repr(self) -> str:
        """With its parameters' shapes, this is all that a compiled graph bakes in."""
        return str(self.settings)
