"""The model class for `MirroredWeights`: transformers' layers around vLLM's attention."""

from typing import Any

from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.layers.attention.attention import Attention

from fp8lora.rollout.vllm.engine.plugin import shared_weights
from fp8lora.rollout.vllm.mirror.decoder import MirroredWeights

ARCHITECTURE = "FP8LoRAMirrorForCausalLM"


def _weights() -> MirroredWeights:
    weights = shared_weights()
    assert isinstance(weights, MirroredWeights)
    return weights


def _cache_name(layer: int | None) -> str | None:
    return None if layer is None else f"model.layers.{layer}.attention"


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0})
class _Decoder(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.decoder = _weights().decoder
        for index, call in enumerate(_weights().attentions):
            call.module.paged_attention = Attention(
                call.heads,
                call.head_dim,
                call.scale,
                call.kv_heads,
                cache_config=vllm_config.cache_config,
                logits_soft_cap=call.soft_cap,
                per_layer_sliding_window=call.window,
                prefix=_cache_name(index),
                kv_sharing_target_layer_name=_cache_name(call.keys_from),
            )

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        row = {"input_ids": input_ids[None], "position_ids": positions[None]}
        return self.decoder(**row, use_cache=False, return_dict=False)[0][0]


class MirroredModel(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.model = _Decoder(vllm_config=vllm_config)
        self.lm_head, self._after_head = _weights().head, _weights().after_head

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.decoder.get_input_embeddings()(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        return self.model(input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.lm_head(hidden_states)
        for step in self._after_head:
            logits = step(logits)
        return logits.float()


ModelRegistry.register_model(ARCHITECTURE, MirroredModel)
