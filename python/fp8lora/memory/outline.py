"""A run's model on the meta device: its real layers and adapter, with no memory behind them."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8lora.checkpoint.adapter import Adapter
from fp8lora.checkpoint.architecture import build_skeleton, read_config
from fp8lora.checkpoint.formats import PER_ROW, PER_TENSOR
from fp8lora.checkpoint.reader import Description
from fp8lora.checkpoint.source import HUB_OPTIONS, CheckpointError, Source
from fp8lora.guards.device import host_tables
from fp8lora.models.selection import select_layers
from fp8lora.nn.convert import fuse, get_peft_model, model_modes, quantize_layers
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.parallel.cuts import Cut, check_split, cuts_of
from fp8lora.tensor import FP8Tensor

_OF_NO_SIZE = (
    *("variant", "device_map", "attn_implementation"),
    *("fast_inference", "max_lora_rank", "max_seq_length", "fsdp"),
)


@dataclass(frozen=True)
class Outline:
    """Its tensors are whole. One of `ranks` holds an equal part of each that is in `cuts`."""

    model: Any
    is_stored_as_fp8: bool
    ranks: int
    cuts: dict[Tensor, Cut]

    def size(self, weight: Tensor, dim: int) -> int:
        """On one rank. `dim` is `ROWS` or `COLUMNS`."""
        cut = self.cuts.get(weight)
        return weight.shape[dim] // (self.ranks if cut and cut.dim == dim else 1)

    def bytes_of(self, weight: Tensor) -> int:
        """On one rank. A scale that spans a whole run of features serves every rank."""
        parts = [weight.qdata, weight.scale] if isinstance(weight, FP8Tensor) else [weight]
        cut = self.cuts.get(weight)
        return sum(
            part.nbytes // (self.ranks if cut and part.shape[cut.dim] > len(cut.widths) else 1)
            for part in parts
        )


def outline(
    model: str | os.PathLike[str],
    lora: Callable[[Any], Any] | None,
    *,
    dtype: str | torch.dtype,
    load_in_fp8: bool | str = True,
    activations: str = "fp8",
    backward: str | None = None,
    block_size: Sequence[int] = (128, 128),
    skip: Sequence[str] = (),
    kv_cache: str = "bf16",
    tensor_parallel_size: int = 1,
    **others: Any,
) -> Outline:
    """Takes `from_pretrained`'s arguments, and reads only `config.json`.

    `lora` gives the adapter's config for a base. Without it, every weight is trained.
    """
    if unknown := others.keys() - {*HUB_OPTIONS, *_OF_NO_SIZE}:
        raise ValueError(f"the memory of a model that is loaded with {min(unknown)} is not known")
    if not isinstance(dtype := getattr(torch, str(dtype), dtype), torch.dtype):
        raise ValueError(f"with dtype={dtype!r}, the checkpoint's files decide the model's memory")
    hub = {name: others[name] for name in HUB_OPTIONS if name in others}
    stored = Description(Source(model, **hub))
    is_fp8 = bool(stored.describe or stored.source.find("hf_quant_config.json"))
    config, _ = read_config(stored, trust_remote_code=False)
    base = build_skeleton(config, dtype=dtype, trust_remote_code=False)
    for table in host_tables(base):
        table.weight = nn.Parameter(table.weight[:0])
    scaling = "row" if load_in_fp8 is True else load_in_fp8
    if scaling and is_fp8:
        scaling, block_size = _stored_scaling(stored)
    check_split(tensor_parallel_size, is_fp8=bool(scaling))
    cuts = {}
    if tensor_parallel_size > 1:
        cuts = cuts_of(base, tensor_parallel_size, block_size if scaling == "block" else None)
    if scaling:
        names = select_layers(base, skip)
        options = model_modes(activations, backward) | {"block_size": block_size}
        quantize_layers(base, names, str(scaling), None, _first_expert, **options)
        fuse(base)
    if kv_cache == "fp8":
        round_keys_and_values(base)
    by_weight = {base.get_parameter(name): cut for name, cut in cuts.items()}
    with torch.device("meta"):
        trained = get_peft_model(base, lora(base)) if lora else base.requires_grad_()
    return Outline(trained.train(), is_fp8, tensor_parallel_size, by_weight)


def outline_of_adapter(adapter: Adapter, **given: Any) -> Outline:
    """Takes `from_adapter`'s arguments."""
    return outline(lora=adapter.config_for, **adapter.resolve(given))


def _first_expert(stack: Tensor, parts: int) -> list[Sequence[Tensor]]:
    """It gives the whole stack its shape."""
    return [stack.detach()[0].chunk(parts)]


def _stored_scaling(stored: Description) -> tuple[str, Any]:
    block = PER_ROW
    if stored.describe:
        with suppress(CheckpointError, IndexError):  # Some formats say it only beside the weights.
            block = stored.describe("", {}).blocks[-1]
    return {PER_ROW: "row", PER_TENSOR: "tensor"}.get(block, "block"), block
