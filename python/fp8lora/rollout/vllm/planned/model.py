"""Our own model class for vLLM. It keeps the scheduler, the pages and the graphs."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides

from fp8lora.ops.attention import causal, fp8_cache, paged
from fp8lora.rollout.vllm.engine.plugin import attention_layers, shared_weights
from fp8lora.rollout.vllm.planned.backend import FP8Pages, OwnPages
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.rollout.vllm.support import CannotServe
from fp8lora.runtime.mixers.attention import Pages, Past

ARCHITECTURE = "FP8LoRAForCausalLM"


def has_own_attention(weights: PlannedWeights, cache_config: Any) -> bool:
    """Whether our kernels read the pages. Otherwise vLLM's attention does."""
    if weights.attentions[0].cell_bytes:
        return True
    dims = {shape.head_dim for shape in weights.attentions}
    is_plain = cache_config.cache_dtype in ("auto", "bfloat16")
    return is_plain and all(causal.has_kernel(weights.head, dim) for dim in dims)


class PlannedModel(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        weights = shared_weights()
        assert isinstance(weights, PlannedWeights)
        self.weights, self._drafts = weights, vllm_config.num_spec_tokens_for_verification
        self.reads_pages = has_own_attention(weights, vllm_config.cache_config)
        if weights.needs_index and not self.reads_pages:
            raise CannotServe(
                "its sequences can outgrow its indexer's budget. That takes our own attention, "
                "which needs Hopper, bfloat16 and no kv_cache_dtype"
            )
        # With no Triton, vLLM's CPU build has a runner of its own, which takes no sampler of ours.
        if self.reads_pages and not current_platform.uses_standalone_cpu_model_runner():
            self.get_model_state_cls = self._state_class
        backend = FP8Pages if weights.attentions[0].cell_bytes else OwnPages
        options = {"attn_backend": backend} if self.reads_pages else {}
        self.caches = nn.ModuleList(attention_layers(weights.attentions, vllm_config, **options))
        if weights.drafter is not None:
            most_tokens = vllm_config.scheduler_config.max_num_batched_tokens
            self._features = features = weights.head.new_zeros(most_tokens, weights.head.shape[1])
            self.get_mtp_target_hidden_states = lambda: features  # which vLLM gives the speculator

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.weights.model.embed(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        drafter, past_of = self.weights.drafter, partial(self._past_of, {})
        if drafter is None or not isinstance(pages := past_of(-1), Pages):
            return self.weights.model.hidden_states(input_ids, positions, past_of)
        tapped: dict[int, Any] = dict.fromkeys(drafter.tapped_layers)
        last = self.weights.model.hidden_states(input_ids, positions, past_of, tapped)
        features = drafter.features([*map(tapped.__getitem__, drafter.tapped_layers), last])
        # `Chain` mends the key of each sequence's last token, whose follower is not known yet.
        entry = drafter.enter(features, input_ids.roll(-1))
        drafter.remember(entry, drafter.rotary(positions), *pages)
        self._features[: len(features)] = features
        return last

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.weights.model.logits(hidden_states)
        return logits if self.weights.has_own_sampler else self.weights.after_head.in_fp32(logits)

    def _state_class(self) -> type:
        from fp8lora.rollout.vllm.planned.sampler import ModelState  # with Triton

        return ModelState

    def _past_of(self, steps: dict[int, paged.Step], index: int) -> Past:
        """vLLM gives each group of like layers a page table. `steps` has this forward's so far."""
        layer: Any = self.caches[index]
        if not self.reads_pages:
            return partial(_attend_as_vllm, layer)
        group, _, _, slots = get_attention_context(layer.layer_name)
        if group is None:  # a trial run, before there is a cache
            return lambda q, k, v: q
        if id(group) not in steps:
            sequences = group.block_table_tensor, group.query_start_loc, group.seq_lens
            steps[id(group)] = paged.Step(*sequences, group.max_query_len, drafts=self._drafts)
        return Pages(pages_of(layer, steps[id(group)]), slots)


def pages_of(layer: Any, step: Any) -> paged.Paged:
    cells = layer.kv_cache.transpose(1, 2)
    if layer.attn_backend is FP8Pages:
        return fp8_cache.of_cells(cells, step)
    halves = cells.split(layer.head_size, dim=-1)
    keys, values = map(canonicalize_singleton_dim_strides, halves)  # for a single head
    return paged.Paged(keys, values, step)


def _attend_as_vllm(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if layer.kv_sharing_target_layer_name:  # It wants their shape, and does not read them.
        k = v = q.new_empty(len(q), layer.num_kv_heads, q.shape[2])
    attended = layer(*(causal.padded(x).flatten(1) for x in (q, k, v)))
    return causal.unpadded(attended.unflatten(1, (layer.num_heads, -1)), q.shape[2])


ModelRegistry.register_model(ARCHITECTURE, PlannedModel)
