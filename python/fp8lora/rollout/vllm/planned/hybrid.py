"""Our model class where some layers are delta nets. vLLM keeps each one's past in a page, which it
copies to fork a sequence, and never reads."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_positional_copy_spec
from vllm.v1.attention.backends.linear_attn import LinearAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import MambaSpec

from fp8lora.ops.delta import paged
from fp8lora.ops.delta.rule import Step
from fp8lora.rollout.vllm.engine.plugin import layer_name, shared_weights
from fp8lora.rollout.vllm.planned.backend import Tables
from fp8lora.rollout.vllm.planned.model import PlannedModel
from fp8lora.rollout.vllm.planned.n_grams import LooksUpNGrams
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.rollout.vllm.support import CannotServe
from fp8lora.runtime import n_grams

ARCHITECTURE = "FP8LoRAHybridForCausalLM"


class _Backend(LinearAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return Tables


class _StateLayer(nn.Module, MambaBase):
    kv_cache: tuple[torch.Tensor, ...]
    mamba_type = MambaAttentionBackendEnum.LINEAR

    def __init__(self, layout: paged.PageLayout, name: str, config: Any) -> None:
        super().__init__()
        self._layout, self._name, self._cache_config = layout, name, config.cache_config
        config.compilation_config.static_forward_context[name] = self

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self._layout.shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._layout.dtypes

    def get_attn_backend(self) -> type:
        return _Backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """A page can take its drafts back, where vLLM would reserve another for each."""
        config = super().get_kv_cache_config(vllm_config)
        params = replace(config.manager_config.params, num_speculative_blocks=0)
        return replace(config, manager_config=replace(config.manager_config, params=params))

    def past(self, steps: dict[int, Any]) -> paged.Pages | None:
        """None in a trial run, before there is a cache."""
        if (group := (get_forward_context().attn_metadata or {}).get(self._name)) is None:
            return None
        if id(group) not in steps:
            # Before the step, vLLM has moved each sequence's page to where its last token will be.
            last = (group.seq_lens - 1).clamp(min=0) // self._cache_config.mamba_block_size
            pages = group.block_table_tensor.gather(1, last[:, None].long())[:, 0]
            sequences = pages, group.query_start_loc, group.seq_lens
            steps[id(group)] = Step.of(*sequences, group.max_query_len)
        return paged.Pages._make([*self.kv_cache[:3], steps[id(group)]])


class HybridModel(PlannedModel):
    is_hybrid = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for index, layout in _layouts(vllm_config).items():
            # vLLM orders the layers by the numbers in their names, which must differ.
            name = layer_name(len(self.caches))
            self.caches.insert(index, _StateLayer(layout, name, vllm_config))
        # Only our own state looks them up, in a record of each request that has no drafts.
        can_look_up = hasattr(self, "get_model_state_cls") and not vllm_config.speculative_config
        if self.weights.n_grams and not can_look_up:
            raise CannotServe(
                "its n-grams need our own attention, and so no kv_cache_dtype, and they rule out a "
                "speculative_config"
            )
        most_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.looked_up = {
            index: self.weights.head.new_zeros(most_tokens, own.width)
            for index, own in self.weights.n_grams.items()
        }

    @classmethod
    def get_mamba_specs_from_config(cls, vllm_config: Any) -> list[MambaSpec]:
        return [MambaSpec(block_size=1, **own._asdict()) for own in _layouts(vllm_config).values()]

    def get_mamba_state_copy_funcs(self, kinds: Any) -> dict[Any, tuple[Any, ...]]:
        tensors = len(next(iter(self.weights.page_layouts().values())).shapes)
        return dict.fromkeys(kinds, (get_positional_copy_spec,) * tensors)  # each one whole

    def _state_class(self) -> type:
        """Ours, with vLLM's for moving the pages. That one imports many kernels."""
        from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

        bases = LooksUpNGrams, super()._state_class(), MambaHybridModelState
        return type("HybridModelState", bases, {})

    def _past_of(self, steps: dict[int, Any], index: int) -> Any:
        layer = self.caches[index]
        if not isinstance(layer, _StateLayer):
            return super()._past_of(steps, index)
        if (pages := layer.past(steps)) and index in self.looked_up:
            return n_grams.Past(pages, layer.kv_cache[-1], self.looked_up[index])
        return pages


def _layouts(vllm_config: Any) -> dict[int, paged.PageLayout]:
    weights, drafts = shared_weights(), vllm_config.num_spec_tokens_for_verification
    assert isinstance(weights, PlannedWeights)
    return weights.page_layouts(drafts)


ModelRegistry.register_model(ARCHITECTURE, HybridModel)
