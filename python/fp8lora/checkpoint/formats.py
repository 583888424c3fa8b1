"""What each producer's `quantization_config` says about how its weights are scaled."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from fp8lora.checkpoint.source import CheckpointError, parse_json

# Our own entries in `config.json`, which other readers ignore.
COARSE_BLOCK_FIELD = "coarse_block_size"
DEFERRED_FIELD = "fp8lora_deferred_experts"

# A block's extent along each axis; None spans the whole axis.
Block = tuple[int | None, int | None]
PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)

_MODELOPT_BLOCKS: dict[str, Block] = {
    "FP8": PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW,
    "FP8_PB_WO": (128, 128),
    "MXFP8": (1, 32),
}
_UNPACKED = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")


@dataclass(frozen=True)
class Layout:
    """How one FP8 weight is scaled."""

    blocks: tuple[Block, ...]  # what the format declares; more than one only where it is silent
    activation_bound: float | None = None
    # The block size that the scales had before they were repeated for an export.
    coarse_block: tuple[int, int] | None = None


# (weight's name, the safetensors metadata) -> its layout
Describe = Callable[[str, Mapping[str, str]], Layout]


class DeferredExperts(NamedTuple):
    """Those that no other reader could take as FP8. We quantize them as they load."""

    layers: list[str]
    scaling: str
    block_size: tuple[int, ...]

    @classmethod
    def read(cls, entry: Any) -> Self:
        if not isinstance(layers := _section(DEFERRED_FIELD, entry).get("layers"), list):
            raise _refuse(f"{DEFERRED_FIELD}.layers", layers, "a list of names")
        return cls(
            layers,
            _one_of(f"{DEFERRED_FIELD}.scaling", entry.get("scaling"), ["row", "block", "tensor"]),
            _block_size(f"{DEFERRED_FIELD}.block_size", entry.get("block_size")),
        )


def read_format(config: Any) -> Describe:
    """Refuses what the configuration alone rules out, before any weight is fetched."""
    if not isinstance(config, dict):
        raise CheckpointError(f"quantization_config must be a JSON object, got {config!r}")
    if isinstance(nested := config.get("quantization"), dict):  # as ModelOpt's own file has it
        config = config | nested
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    reader = _READERS.get(str(method).lower())
    if reader is None:
        raise CheckpointError(
            f"quantization_config.quant_method is {method!r}; supported: {', '.join(_READERS)}"
        )
    return reader(config)


def _finegrained(config: dict[str, Any]) -> Describe:
    """transformers' fine-grained FP8 (Qwen3, DeepSeek), and AutoFP8."""
    _one_of("fmt", config.get("fmt") or "e4m3", ["e4m3", "e4m3fn", "float8_e4m3fn"])
    _one_of("scale_fmt", config.get("scale_fmt") or "float", ["float", "ue8m0"])
    _one_of(
        "activation_scheme", config.get("activation_scheme") or "dynamic", ["dynamic", "static"]
    )
    blocks: tuple[Block, ...]
    if "weight_block_size" not in config:
        blocks = (PER_TENSOR, (128, 128))  # vLLM's default, and transformers'
    elif config["weight_block_size"] is None:
        blocks = (PER_TENSOR,)
    else:
        blocks = (_block_size("weight_block_size", config["weight_block_size"]),)
    coarse = config.get(COARSE_BLOCK_FIELD)
    layout = Layout(
        blocks, coarse_block=_block_size(COARSE_BLOCK_FIELD, coarse) if coarse else None
    )
    return lambda name, metadata: layout


def _fbgemm(config: dict[str, Any]) -> Describe:
    """Row scales, and a bound on the activations, whose default is transformers'."""
    limit = _bound("activation_scale_ub", config.get("activation_scale_ub", 1200.0))
    return lambda name, metadata: Layout((PER_ROW,), limit)


def _compressed_tensors(config: dict[str, Any]) -> Describe:
    """As llm-compressor writes it."""
    _one_of("format", config.get("format") or "dense", _UNPACKED)
    if config.get("transform_config"):
        raise CheckpointError("transform_config is set; fp8lora does not apply weight rotations")
    sparsity = _section("sparsity_config", config.get("sparsity_config") or {})
    _one_of("sparsity_config.format", sparsity.get("format") or "dense", ["dense"])
    return _read_groups(config.get("config_groups") or {})


def _read_groups(groups: Any) -> Describe:
    """A module named as a target has its group's block; any other may have any group's.

    The loader takes the one that fits the scales, and refuses if two different ones do. That
    spares running regular expressions that came with the checkpoint.
    """
    blocks: list[Block] = []
    named: dict[str, Block] = {}
    for key, group in _section("config_groups", groups).items():
        field = f"config_groups.{key}"
        if _section(field, group).get("weights") is None:
            continue
        _one_of(f"{field}.format", group.get("format") or "dense", _UNPACKED)
        block = _group_block(f"{field}.weights", _section(f"{field}.weights", group["weights"]))
        blocks.append(block)
        if isinstance(targets := group.get("targets"), list):
            named.update({f"{target}.weight": block for target in targets})
    return lambda name, metadata: Layout((named[name],) if name in named else tuple(blocks))


def _group_block(field: str, weights: dict[str, Any]) -> Block:
    if weights.get("num_bits", 8) != 8:
        raise _refuse(f"{field}.num_bits", weights["num_bits"], "8")
    _one_of(f"{field}.type", weights.get("type", "int"), ["float"])
    if not weights.get("symmetric", True):
        raise _refuse(f"{field}.symmetric", weights["symmetric"], "weights with no zero point")
    group_size = weights.get("group_size")
    implied = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    strategies = ["tensor", "channel", "block", "group"]
    match _one_of(f"{field}.strategy", weights.get("strategy") or implied, strategies):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_ROW
        case "group":
            return _block_size(f"{field}.group_size", [1, group_size])
    return _block_size(f"{field}.block_structure", weights.get("block_structure"))


def _modelopt(config: dict[str, Any]) -> Describe:
    """NVIDIA ModelOpt's, which may be the `quantization` of `hf_quant_config.json`."""
    algorithm = _one_of("quant_algo", config.get("quant_algo"), _MODELOPT_BLOCKS)
    block = _MODELOPT_BLOCKS[algorithm]
    if algorithm == "FP8_PB_WO" and config.get("group_size"):
        block = _block_size("group_size", [config["group_size"]] * 2)
    elif algorithm == "FP8_PB_WO" and config.get("config_groups"):
        return _read_groups(config["config_groups"])
    return lambda name, metadata: Layout((block,))


def _torchao_layout(name: str, metadata: Mapping[str, str]) -> Layout:
    """Each weight is described by JSON in its file's header."""
    if name not in metadata:
        raise CheckpointError(f"the safetensors metadata has no torchao entry for {name}")
    entry = parse_json(metadata[name], f"the metadata of {name}")
    _one_of(f"the _type of {name}", entry.get("_type"), ["Float8Tensor"])
    fields = _section(f"the _data of {name}", entry.get("_data"))
    limit = None
    match fields:
        case {"act_quant_kwargs": {"_data": {"hp_value_ub": value}}}:
            limit = _bound(f"the hp_value_ub of {name}", value)
    return Layout((_block_size(f"the block_size of {name}", fields.get("block_size")),), limit)


_READERS: dict[str, Callable[[dict[str, Any]], Describe]] = {
    "fp8": _finegrained,
    "fbgemm_fp8": _fbgemm,
    "compressed-tensors": _compressed_tensors,
    "torchao": lambda config: _torchao_layout,
    "modelopt": _modelopt,
    "modelopt_fp8": lambda config: _modelopt({"quant_algo": "FP8"} | config),
}


def _refuse(field: str, value: Any, wanted: str) -> CheckpointError:
    return CheckpointError(f"{field} is {value!r}; fp8lora reads {wanted}")


def _one_of(field: str, value: Any, allowed: Collection[str]) -> str:
    for choice in allowed:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise _refuse(field, value, " or ".join(map(repr, allowed)))


def _block_size(field: str, value: Any) -> tuple[int, int]:
    match value:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise _refuse(field, value, "two positive integers")


def _bound(field: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, int | float) and 0 < value < math.inf:
        return float(value)
    raise _refuse(field, value, "a positive number")


def _section(field: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _refuse(field, value, "a JSON object")
    return value
