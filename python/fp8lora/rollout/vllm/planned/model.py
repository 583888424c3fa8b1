"""Our own model class for vLLM. It keeps the scheduler, the pages and the graphs."""

from typing import Any

from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides

from fp8lora.ops.attention import causal, paged
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.rollout.vllm.engine.plugin import shared_weights
from fp8lora.rollout.vllm.planned.weights import PlannedWeights

ARCHITECTURE = "FP8LoRAForCausalLM"


class PlannedModel(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        weights = shared_weights()
        assert isinstance(weights, PlannedWeights)
        self.weights, self.inference = weights, weights.inference
        plans = self.inference.plans
        config = weights.config
        head_dim = config.head_dim
        self._is_exact = causal.is_batch_invariant(self.inference.head, head_dim) and (
            vllm_config.cache_config.cache_dtype in ("auto", "bfloat16")
        )
        options = {"cache_config": vllm_config.cache_config}
        if self._is_exact:
            from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

            from fp8lora.rollout.vllm.planned.sampler import ModelState

            paged.has_decode_kernel(weights.device, head_dim)
            self.get_model_state_cls = lambda: ModelState  # vLLM's CPU build refuses one
            options["attn_backend"] = FlashAttentionBackend  # for its layout of the cache
        self.caches = nn.ModuleList(
            Attention(
                plan.entry.q_heads,
                head_dim,
                plan.mixer.scaling,
                config.num_key_value_heads,
                prefix=f"model.layers.{index}.attention",
                **options,
            )
            for index, plan in enumerate(plans)
        )

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.inference.embed(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        attend = self._attend_as_the_trainer if self._is_exact else self._attend_as_vllm
        return self.inference.hidden_states(input_ids, positions, attend)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.inference.logits(hidden_states)
        return (
            logits
            if self.weights.has_own_sampler
            else logits.float() / self.inference.logit_divisor
        )

    def _attend_as_the_trainer(self, index: int, qkv: Tensor, rotary: Rotary) -> Tensor:
        layer: Any = self.caches[index]
        step, _, cache, slots = get_attention_context(layer.layer_name)
        if step is None:  # a trial run, before there is a cache
            return qkv[0, :, : layer.num_heads].flatten(1).contiguous()
        halves = cache.transpose(1, 2).split(layer.head_size, dim=-1)
        keys, values = map(canonicalize_singleton_dim_strides, halves)  # for a single head
        q = rotary.to_cache(qkv, keys, values, slots)
        sequences = step.block_table, step.query_start_loc, step.seq_lens
        pages = paged.Paged(keys, values, *sequences, step.max_query_len, step.max_seq_len)
        return paged.attend(q[0], pages, layer.impl.scale).flatten(1)

    def _attend_as_vllm(self, index: int, qkv: Tensor, rotary: Rotary) -> Tensor:
        layer: Any = self.caches[index]
        heads = *rotary.forward(qkv), qkv[:, :, -layer.num_kv_heads :]
        attended = layer(*(causal.padded(x[0]).flatten(1) for x in heads))
        return causal.unpadded(attended.unflatten(1, (layer.num_heads, -1)), qkv.shape[3]).flatten(
            1
        )


ModelRegistry.register_model(ARCHITECTURE, PlannedModel)
