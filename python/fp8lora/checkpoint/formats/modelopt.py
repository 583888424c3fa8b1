"""NVIDIA ModelOpt: `quant_method: modelopt`, or the `quantization` of `hf_quant_config.json`."""

from typing import Any

from fp8lora.checkpoint.formats.compressed_tensors import read_groups
from fp8lora.checkpoint.formats.layout import (
    PER_ROW,
    PER_TENSOR,
    Block,
    Describe,
    Layout,
    block_size,
    one_of,
)

_BLOCKS: dict[str, Block] = {
    "FP8": PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW,
    "FP8_PB_WO": (128, 128),
    "MXFP8": (1, 32),
}


def read(config: dict[str, Any]) -> Describe:
    algorithm = one_of("quant_algo", config.get("quant_algo"), _BLOCKS)
    block = _BLOCKS[algorithm]
    if algorithm == "FP8_PB_WO" and config.get("group_size"):
        block = block_size("group_size", [config["group_size"]] * 2)
    elif algorithm == "FP8_PB_WO" and config.get("config_groups"):
        return read_groups(config["config_groups"])
    return lambda name, metadata: Layout((block,))
