"""Turns any supported checkpoint into named tensors, with FP8 weights as `FP8Tensor`s."""

import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from fp8lora.checkpoint.formats import (
    DEFERRED_FIELD,
    DeferredExperts,
    Describe,
    Layout,
    read_format,
)
from fp8lora.checkpoint.shards import Shards
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.ops.checks import FP8, scale_grid
from fp8lora.tensor import FP8Stack, FP8Tensor

_FLOATS = ("BF16", "F16", "F32", "F64")
_EXPONENTS = ("F8_E8M0", "U8")  # ue8m0: the scale is 2^(byte - 127)

_WEIGHTS = ("weight", "_weight_qdata")
# Whatever its name says, every one of these is multiplied in.
_SCALES = ("weight_scale_inv", "weight_scale", "_weight_scale", "scale")
# Calibration for inference. Activations are scaled per token here, and the KV cache is not FP8.
_CALIBRATION = (
    *("activation_scale", "input_scale", "input_scale_ub", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
)
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_PACKED = ("weight_packed", "qweight")
# Stacked experts are parameters with names of their own, which their scales extend.
_OF_A_STACK = re.compile(r"(.*_proj)(_scale_inv|_scale|_activation_scale|_input_scale)?")


@dataclass(frozen=True)
class _StoredWeight:
    qdata: str
    scale: str
    block_size: tuple[int, int]
    layout: Layout


def _fits(stored: tuple[int, ...], experts: list[int], grid: tuple[int, int]) -> bool:
    """Whether a scale's shape is one of the ways in which producers write this grid.

    A stack has one for each of its `experts`, or a single scale.
    """
    if list(stored[: len(experts)]) == experts:
        stored = stored[len(experts) :]
    elif math.prod(stored) != 1:
        return False
    rows, columns = grid
    spellings = [grid, (rows, 1, columns, 1)] + ([(rows,)] if columns == 1 else [])
    return stored in spellings or math.prod(stored) == rows * columns == 1


def _coarsened(weight: FP8Tensor, block: tuple[int, int]) -> FP8Tensor:
    """The weight in larger blocks, if its scales are merely repeated within them."""
    sizes, scale = list(weight.block_size), weight.scale
    for axis in (-2, -1):
        step, remainder = divmod(block[axis], sizes[axis])
        places = torch.arange(scale.shape[axis], device=scale.device)
        if not remainder and torch.equal(scale.index_select(axis, places // step * step), scale):
            scale, sizes[axis] = scale.index_select(axis, places[::step]), block[axis]
    return weight._with(weight.qdata, scale, block_size=tuple(sizes))


def check_bytes(name: str, weight: FP8Tensor) -> None:
    """Refuses e4m3's two NaN bytes, which the kernels would read as numbers."""
    qdata = weight.qdata
    if qdata.view(torch.int8).max() == 0x7F or qdata.view(torch.uint8).max() == 0xFF:
        raise CheckpointError(f"{name} holds NaN")


class Description:
    """What a checkpoint's `config.json` says. It opens no other file.

    Attributes:
        config: the file, without its quantization entries.
        describe: what those say of an FP8 weight.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = self._read_config()
        self.describe = self._pop_format()
        deferred = self.config.pop(DEFERRED_FIELD, None)
        self.deferred_experts = None if deferred is None else DeferredExperts.read(deferred)

    def _read_config(self) -> dict[str, Any]:
        config = self.source.read_json("config.json")
        if config is not None:
            return config
        if self.source.find("adapter_config.json"):
            raise CheckpointError(
                f"{self.source.name} is an adapter: load it with fp8lora.from_adapter, or --adapter"
            )
        raise CheckpointError(
            f"found no config.json for {self.source.name}, in a directory, the cache or the Hub"
        )

    def _pop_format(self) -> Describe | None:
        sections = [self.config, self.config.get("text_config")]
        entries = [
            section.pop(key, None)
            for section in sections
            if isinstance(section, dict)
            for key in ("quantization_config", "compression_config")
        ]
        return next((read_format(entry) for entry in entries if entry), None)


class Checkpoint(Description):
    """Opening one checks its structure from the file headers alone.

    Attributes:
        names: the tensors as a bf16 checkpoint would name them; scales are part of their weights.
    """

    def __init__(self, source: Source, variant: str | None = None) -> None:
        super().__init__(source)
        describe = self.describe
        self.shards = Shards(source, variant)
        self._fp8: dict[str, _StoredWeight] = {}
        self._modules: dict[str, dict[str, str]] = {}
        for key in self.shards.entries:
            module, leaf = self._split(key)
            self._modules.setdefault(module, {})[leaf] = key
        if describe is None and any(e.dtype == "F8_E4M3" for e in self.shards.entries.values()):
            sidecar = source.read_json("hf_quant_config.json")  # older ModelOpt has only this
            describe = read_format(sidecar.get("quantization")) if sidecar else None
        self.names = [name for module in self._modules for name in self._scan(module, describe)]

    @property
    def is_quantized(self) -> bool:
        return bool(self._fp8)

    def _split(self, key: str) -> tuple[str, str]:
        """A tensor's module and leaf. An FP8 stack counts as a module of its own."""
        match = _OF_A_STACK.fullmatch(key)
        if match and (stack := self.shards.entries.get(match[1])) and stack.dtype == "F8_E4M3":
            ending = match[2] or ""
            return match[1], ending[1:] if ending[1:] in _CALIBRATION else f"weight{ending}"
        module, _, leaf = key.rpartition(".")
        return module, leaf

    def _scan(self, module: str, describe: Describe | None) -> list[str]:
        """Checks one module's tensors, and returns the names that stand for them."""
        keys = dict(self._modules[module])
        if describe is not None:
            keys = {leaf: key for leaf, key in keys.items() if leaf not in _CALIBRATION}
        weight = next((leaf for leaf in _WEIGHTS if leaf in keys), None)
        if weight and self.shards.entries[keys[weight]].dtype == "F8_E4M3":
            name = module if keys[weight] == module else f"{module}.weight"
            self._fp8[name] = self._pair(name, keys.pop(weight), keys, describe)
            return [name, *keys.values()]
        for leaf, key in keys.items():
            self._check_ordinary(leaf, key)
        for leaf in _SCALES[:-1]:
            if leaf in keys and weight == "weight":
                self._check_scale_is_unused(keys["weight"], keys.pop(leaf))
        return list(keys.values())

    def _check_ordinary(self, leaf: str, key: str) -> None:
        dtype = self.shards.entries[key].dtype
        if dtype == "F8_E4M3" and leaf not in _SCALES:
            raise CheckpointError(f"{key} is FP8, but is the weight of no linear layer or experts")
        is_weight = leaf in _WEIGHTS or leaf in _PACKED
        is_narrow = dtype.startswith(("F8", "F6", "F4")) and leaf not in _SCALES
        if is_narrow or (is_weight and (dtype not in _FLOATS or leaf != "weight")):
            raise CheckpointError(
                f"{key} is stored as {dtype}; the only quantized type supported is F8_E4M3 "
                "(float8_e4m3fn), not integers, e5m2 or fnuz"
            )

    def _check_scale_is_unused(self, weight: str, scale: str) -> None:
        """A weight that is not FP8 stands as stored, unless it is FP8 data cast without scales."""
        values = self.shards.read(weight)
        if values.abs().max() > 32 and torch.equal(values.to(FP8).to(values.dtype), values):
            raise CheckpointError(
                f"{weight} holds FP8 values cast to {values.dtype}, with {scale} not applied"
            )
        warnings.warn(f"ignoring {scale}, since {weight} is not stored as FP8", stacklevel=2)

    def _pair(
        self, name: str, qdata: str, keys: dict[str, str], describe: Describe | None
    ) -> _StoredWeight:
        """Finds an FP8 weight's scale and block size, and removes what it uses from `keys`."""
        shape = self.shards.entries[qdata].shape
        if len(shape) not in (2, 3) or 0 in shape:
            raise CheckpointError(f"{qdata} is FP8, but is neither a matrix nor a stack of them")
        if describe is None:
            raise CheckpointError(f"{qdata} is FP8, but config.json has no quantization_config")
        layout = describe(name, self.shards.metadata)
        scales = [keys.pop(leaf) for leaf in _SCALES if leaf in keys]
        if len(scales) != 1:
            leaf = name.rpartition(".")[2]
            found = " and ".join(scales) or f"no {name}_scale_inv or {leaf}_scale"
            raise CheckpointError(f"{qdata} is FP8 and needs one scale, but there is {found}")
        for key in [keys.pop(leaf) for leaf in _ZERO_POINTS if leaf in keys]:
            if self.shards.read(key).float().any():
                raise CheckpointError(f"{key} is not zero; only symmetric FP8 is supported")
        for leaf, key in keys.items():
            if leaf != "bias":
                raise CheckpointError(f"{key} is not understood, and may change what {qdata} means")
            self._check_ordinary(leaf, key)
        return _StoredWeight(qdata, scales[0], self._block_size(qdata, scales[0], layout), layout)

    def _block_size(self, qdata: str, scale: str, layout: Layout) -> tuple[int, int]:
        shape, stored = self.shards.entries[qdata].shape, self.shards.entries[scale]
        if stored.dtype not in _FLOATS + _EXPONENTS:
            raise CheckpointError(f"{scale} is {stored.dtype}; a scale must be a float or ue8m0")
        *experts, n, k = shape
        declared = [(bn or n, bk or k) for bn, bk in layout.blocks]
        fitting = [b for b in declared if _fits(stored.shape, experts, scale_grid((n, k), b))]
        if len({(min(bn, n), min(bk, k)) for bn, bk in fitting}) > 1:
            raise CheckpointError(f"{scale} fits blocks of {fitting}: name {qdata} in one group")
        if not fitting:
            wanted = " or ".join(
                f"{[*experts, *scale_grid((n, k), b)]} for blocks of {b}" for b in declared
            )
            raise CheckpointError(
                f"{scale} has shape {list(stored.shape)}, but {qdata} {list(shape)} needs "
                f"{wanted or 'a weight scheme in quantization_config'}"
            )
        return fitting[0]

    def read(self, name: str, **settings: Any) -> torch.Tensor:
        """One of `names`, on the CPU. `settings` are `FP8Tensor`'s keywords."""
        if name not in self._fp8:
            return self.shards.read(name)
        stored = self._fp8[name]
        qdata, scale = self.shards.read(stored.qdata), self.shards.read(stored.scale)
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        grid = *qdata.shape[:-2], *scale_grid(qdata.shape[-2:], stored.block_size)
        scale = scale.reshape(-1).expand(math.prod(grid)).to(torch.float32, copy=True).reshape(grid)
        if not (scale.isfinite() & (scale >= 0)).all():
            raise CheckpointError(f"{stored.scale} holds a value that is negative or not finite")
        bound, coarse = stored.layout.activation_bound, stored.layout.coarse_block
        kind = FP8Stack if qdata.dim() == 3 else FP8Tensor
        weight = kind(qdata, scale, stored.block_size, activation_bound=bound, **settings)
        return _coarsened(weight, coarse) if coarse else weight
