"""The models' shapes, for benchmarks and tests alike."""

from typing import Any, NamedTuple

import transformers
from torch import nn

from fp8lora.interop.experts import TARGET_PARAMETERS


class Model(NamedTuple):
    family: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool = False
    others: tuple[tuple[str, Any], ...] = ()  # the family's own settings

    @property
    def gemms(self) -> dict[str, tuple[int, int, int]]:
        """N, K and the number of adapters of each GEMM in a layer."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden, 3),
            "o": (self.hidden, self.heads * self.head_dim, 1),
            "gate_up": (2 * self.intermediate, self.hidden, 2),
            "down": (self.hidden, self.intermediate, 1),
        }

    @property
    def has_experts(self) -> bool:
        return "num_experts" in dict(self.others)

    def config(self, **options: Any) -> Any:
        return getattr(transformers, f"{self.family}Config")(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            tie_word_embeddings=self.tied,
            **dict(self.others),
            **options,
        )


def lora_targets(model: Any) -> dict[str, Any]:
    """Every linear layer but the head and an indexer's; with experts, their two stacks too."""
    linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    names = sorted({name.rpartition(".")[2] for name in linears} - {"lm_head", "index_qk_proj"})
    has_experts = hasattr(model.config, "moe_intermediate_size")
    return {
        "target_modules": names,
        "target_parameters": TARGET_PARAMETERS if has_experts else None,
    }


def _delta_net(value_heads: int) -> tuple[tuple[str, Any], ...]:
    heads = ("linear_num_key_heads", 16), ("linear_num_value_heads", value_heads)
    sizes = ("linear_key_head_dim", 128), ("linear_value_head_dim", 128)
    return *heads, *sizes, ("mamba_ssm_dtype", "float32")


_GEMMA_3 = ("sliding_window", 1024), ("query_pre_attn_scalar", 256)


def _experts(count: int, chosen: int, width: int) -> tuple[tuple[str, Any], ...]:
    sizes = ("num_experts", count), ("num_experts_per_tok", chosen)
    return *sizes, ("moe_intermediate_size", width), ("norm_topk_prob", True)


_QWEN_3_5_MOE = _delta_net(32) + _experts(256, 8, 512)

MODELS = {
    "qwen3-8b": Model("Qwen3", 4096, 12288, 36, 32, 8, 128, 151936),
    "qwen3-32b": Model("Qwen3", 5120, 25600, 64, 64, 8, 128, 151936),
    "qwen3-30b-a3b": Model(
        "Qwen3Moe", 2048, 6144, 48, 32, 4, 128, 151936, False, _experts(128, 8, 768)
    ),
    "llama-3.2-1b": Model("Llama", 2048, 8192, 16, 32, 8, 64, 128256, tied=True),
    "gemma-3-12b": Model("Gemma3Text", 3840, 15360, 48, 16, 8, 256, 262208, True, _GEMMA_3),
    "qwen3.5-9b": Model("Qwen3_5Text", 4096, 12288, 32, 16, 4, 256, 248320, False, _delta_net(32)),
    "qwen3.5-27b": Model("Qwen3_5Text", 5120, 17408, 64, 24, 4, 256, 248320, False, _delta_net(48)),
    "qwen3.5-35b-a3b": Model(
        "Qwen3_5MoeText", 2048, 512, 40, 16, 2, 256, 248320, False, _QWEN_3_5_MOE
    ),
    "qwen4-moe": Model(
        "Qwen4MoeText", 2048, 512, 40, 16, 2, 256, 248320, False, _experts(128, 10, 512)
    ),
    "tiny": Model("Qwen3", 128, 256, 2, 2, 1, 64, 256),
}
