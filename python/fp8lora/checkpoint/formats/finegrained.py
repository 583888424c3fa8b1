"""`quant_method: fp8`: transformers' fine-grained FP8 (Qwen3, DeepSeek), and AutoFP8."""

from typing import Any

from fp8lora.checkpoint.formats.layout import (
    PER_TENSOR,
    Block,
    Describe,
    Layout,
    block_size,
    one_of,
)

# Ours: see `export_format.py`. Other readers ignore it.
COARSE_BLOCK_FIELD = "coarse_block_size"


def read(config: dict[str, Any]) -> Describe:
    one_of("fmt", config.get("fmt") or "e4m3", ["e4m3", "e4m3fn", "float8_e4m3fn"])
    one_of("scale_fmt", config.get("scale_fmt") or "float", ["float", "ue8m0"])
    one_of("activation_scheme", config.get("activation_scheme") or "dynamic", ["dynamic", "static"])
    blocks: tuple[Block, ...]
    if "weight_block_size" not in config:
        blocks = (PER_TENSOR, (128, 128))  # vLLM's default, and transformers'
    elif config["weight_block_size"] is None:
        blocks = (PER_TENSOR,)
    else:
        blocks = (block_size("weight_block_size", config["weight_block_size"]),)
    coarse = config.get(COARSE_BLOCK_FIELD)
    layout = Layout(blocks, coarse_block=block_size(COARSE_BLOCK_FIELD, coarse) if coarse else None)
    return lambda name, metadata: layout
