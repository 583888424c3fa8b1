"""A layer's experts for the sampler: the trainer's stacks, and buffers for their adapters."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fp8lora.interop.experts import settings_of, stack_gemms, stored_tensors
from fp8lora.ops.experts.layer import waits_for_device
from fp8lora.ops.experts.op import experts, matrices_for
from fp8lora.rollout.vllm.adapter import AdapterBuffers


def _frozen(tensors: list[Tensor]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(t.detach(), requires_grad=False) for t in tensors)


class SharedExperts(nn.Module):
    """Takes the place of transformers' module."""

    def __init__(
        self, module: Any, wrappers: Mapping[str, Any], buffers: AdapterBuffers, activations: str
    ) -> None:
        super().__init__()
        stored = stored_tensors(module)
        self.settings = settings_of(module)._replace(activations=activations)
        adapters = map(buffers.allocate, stack_gemms(wrappers))
        self.stored = _frozen(stored)
        self.adapters = _frozen(matrices_for(stored, adapters, buffers.dtype))
        self.waits_for_device = waits_for_device(stored, self.settings, buffers.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tensors = list(self.stored), list(self.adapters)
        return experts(hidden_states, top_k_index, top_k_weights, *tensors, self.settings)

    def extra_repr(self) -> str:
        """With its parameters' shapes, this is all that a compiled graph bakes in."""
        return str(self.settings)
