"""`quant_method: torchao`, in safetensors: each weight is described by JSON in the file header."""

from collections.abc import Mapping
from typing import Any

from fp8lora.checkpoint.formats.layout import Describe, Layout, block_size, bound, one_of, section
from fp8lora.checkpoint.source import CheckpointError, parse_json


def _describe(name: str, metadata: Mapping[str, str]) -> Layout:
    if name not in metadata:
        raise CheckpointError(f"the safetensors metadata has no torchao entry for {name}")
    entry = parse_json(metadata[name], f"the metadata of {name}")
    one_of(f"the _type of {name}", entry.get("_type"), ["Float8Tensor"])
    fields = section(f"the _data of {name}", entry.get("_data"))
    limit = None
    match fields:
        case {"act_quant_kwargs": {"_data": {"hp_value_ub": value}}}:
            limit = bound(f"the hp_value_ub of {name}", value)
    return Layout((block_size(f"the block_size of {name}", fields.get("block_size")),), limit)


def read(config: dict[str, Any]) -> Describe:
    return _describe
