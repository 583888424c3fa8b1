"""The model class for `MirroredWeights`: transformers' layers around vLLM's attention."""

from typing import Any

from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.compilation.decorators import support_torch_compile

from fp8lora.rollout.vllm.engine.plugin import attention_layers, shared_weights
from fp8lora.rollout.vllm.mirror.decoder import MirroredWeights

ARCHITECTURE = "FP8LoRAMirrorForCausalLM"


def _weights() -> MirroredWeights:
    weights = shared_weights()
    assert isinstance(weights, MirroredWeights)
    return weights


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0})
class _Decoder(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        weights = _weights()
        self.decoder = weights.decoder
        layers = attention_layers(weights.attentions, vllm_config)
        for module, layer in zip(weights.attention_modules, layers, strict=True):
            module.paged_attention = layer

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
        return self._after_head.in_fp32(self.lm_head(hidden_states))


ModelRegistry.register_model(ARCHITECTURE, MirroredModel)
