"""The models' shapes, for benchmarks and tests alike."""

from typing import Any, NamedTuple

import transformers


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

    @property
    def gemms(self) -> dict[str, tuple[int, int, int]]:
        """N, K and the number of adapters of each GEMM in a layer."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden, 3),
            "o": (self.hidden, self.heads * self.head_dim, 1),
            "gate_up": (2 * self.intermediate, self.hidden, 2),
            "down": (self.hidden, self.intermediate, 1),
        }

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
            **options,
        )


MODELS = {
    "qwen3-8b": Model("Qwen3", 4096, 12288, 36, 32, 8, 128, 151936),
    "qwen3-32b": Model("Qwen3", 5120, 25600, 64, 64, 8, 128, 151936),
    "llama-3.2-1b": Model("Llama", 2048, 8192, 16, 32, 8, 64, 128256, tied=True),
    "tiny": Model("Qwen3", 128, 256, 2, 2, 1, 64, 256),
}
