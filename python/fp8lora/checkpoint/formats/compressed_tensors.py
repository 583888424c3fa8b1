"""`quant_method: compressed-tensors`, as llm-compressor writes it."""

from typing import Any

from fp8lora.checkpoint.formats.layout import (
    PER_ROW,
    PER_TENSOR,
    Block,
    Describe,
    Layout,
    block_size,
    one_of,
    refuse,
    section,
)
from fp8lora.checkpoint.source import CheckpointError

_UNPACKED = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")


def _group_block(field: str, weights: dict[str, Any]) -> Block:
    if weights.get("num_bits", 8) != 8:
        raise refuse(f"{field}.num_bits", weights["num_bits"], "8")
    one_of(f"{field}.type", weights.get("type", "int"), ["float"])
    if not weights.get("symmetric", True):
        raise refuse(f"{field}.symmetric", weights["symmetric"], "weights with no zero point")
    group_size = weights.get("group_size")
    implied = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    strategies = ["tensor", "channel", "block", "group"]
    match one_of(f"{field}.strategy", weights.get("strategy") or implied, strategies):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_ROW
        case "group":
            return block_size(f"{field}.group_size", [1, group_size])
    return block_size(f"{field}.block_structure", weights.get("block_structure"))


def read_groups(groups: Any) -> Describe:
    """A module named as a target has its group's block; any other may have any group's.

    The loader takes the one that fits the scales, and refuses if two different ones do. That
    spares running regular expressions that came with the checkpoint.
    """
    blocks: list[Block] = []
    named: dict[str, Block] = {}
    for key, group in section("config_groups", groups).items():
        field = f"config_groups.{key}"
        if section(field, group).get("weights") is None:
            continue
        one_of(f"{field}.format", group.get("format") or "dense", _UNPACKED)
        block = _group_block(f"{field}.weights", section(f"{field}.weights", group["weights"]))
        blocks.append(block)
        if isinstance(targets := group.get("targets"), list):
            named.update({f"{target}.weight": block for target in targets})
    return lambda name, metadata: Layout((named[name],) if name in named else tuple(blocks))


def read(config: dict[str, Any]) -> Describe:
    one_of("format", config.get("format") or "dense", _UNPACKED)
    if config.get("transform_config"):
        raise CheckpointError("transform_config is set; fp8lora does not apply weight rotations")
    sparsity = section("sparsity_config", config.get("sparsity_config") or {})
    one_of("sparsity_config.format", sparsity.get("format") or "dense", ["dense"])
    return read_groups(config.get("config_groups") or {})
