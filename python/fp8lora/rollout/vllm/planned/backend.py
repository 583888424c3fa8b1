"""What vLLM calls an attention backend, for pages that only our kernels read and write."""

from dataclasses import replace
from typing import Any

from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImplBase,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from fp8lora.ops.attention import fp8_cache


class Tables(AttentionMetadataBuilder):
    """Hands on the runner's own tables. They stay where they are, so a CUDA graph can read them."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # which is abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **unused: Any) -> Any:
        return common_attn_metadata


class _NeverCalled(AttentionImplBase):
    def __init__(self, num_heads: int, head_size: int, *unused: Any) -> None:
        self.num_heads, self.head_size = num_heads, head_size


class OwnPages(AttentionBackend):
    forward_includes_kv_cache_update = False  # so vLLM tells each layer its slots

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return _NeverCalled

    @staticmethod
    def get_builder_cls() -> type:
        return Tables

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """A head's tokens side by side. In any other order, vLLM would copy a page head by head
        and token by token whenever a sequence forks inside it."""
        return (KVCacheLayout.LBHNC,)


class FP8Pages(OwnPages):
    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """From this, vLLM also finds how many tokens' keys take the room of a delta net's state."""
        return replace(spec, state_content_bytes=fp8_cache.cell_bytes(spec.head_size))
