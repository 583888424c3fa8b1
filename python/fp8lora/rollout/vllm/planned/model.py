"""Our own model class for vLLM. It keeps the scheduler, the pages and the graphs."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides

from fp8lora.ops.attention import causal, fp8_cache, paged
from fp8lora.rollout.vllm.engine.plugin import attention_layers, shared_weights
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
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
        self.weights, options = weights, {}
        self._reads_pages = has_own_attention(weights, vllm_config.cache_config)
        if self._reads_pages and weights.device.type == "cuda":
            from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

            from fp8lora.rollout.vllm.planned.sampler import ModelState

            self.get_model_state_cls = lambda: ModelState  # vLLM's CPU build refuses one
            options["attn_backend"] = FlashAttentionBackend  # for its layout of the cache
        self.caches = nn.ModuleList(attention_layers(weights.attentions, vllm_config, **options))

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.weights.model.embed(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        return self.weights.model.hidden_states(input_ids, positions, partial(self._past_of, {}))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.weights.model.logits(hidden_states)
        return logits if self.weights.has_own_sampler else self.weights.after_head.in_fp32(logits)

    def _past_of(self, steps: dict[int, paged.Step], index: int) -> Past:
        """vLLM gives each group of like layers a page table. `steps` has this forward's so far."""
        layer: Any = self.caches[index]
        if not self._reads_pages:
            return partial(_attend_as_vllm, layer)
        group, _, cache, slots = get_attention_context(layer.layer_name)
        if group is None:  # a trial run, before there is a cache
            return lambda q, k, v: q
        if id(group) not in steps:
            sequences = group.block_table, group.query_start_loc, group.seq_lens
            steps[id(group)] = paged.Step(*sequences, group.max_query_len)
        cells, step = cache.transpose(1, 2), steps[id(group)]
        if layer.cell_bytes:
            return Pages(fp8_cache.of_cells(cells, step), slots)
        halves = cells.split(layer.head_size, dim=-1)
        keys, values = map(canonicalize_singleton_dim_strides, halves)  # for a single head
        return Pages(paged.Paged(keys, values, step), slots)


def _attend_as_vllm(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if layer.kv_sharing_target_layer_name:  # It wants their shape, and does not read them.
        k = v = q.new_empty(len(q), layer.num_kv_heads, q.shape[2])
    attended = layer(*(causal.padded(x).flatten(1) for x in (q, k, v)))
    return causal.unpadded(attended.unflatten(1, (layer.num_heads, -1)), q.shape[2])


ModelRegistry.register_model(ARCHITECTURE, PlannedModel)
