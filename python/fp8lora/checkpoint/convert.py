"""From one checkpoint on disk to another: what `fp8lora quantize` and `fp8lora export` do."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..models.selection import select_layers
from ..tensor import quantize, resolve_block_size
from .adapter import Adapter
from .architecture import build_skeleton, read_config, stored_names
from .export_format import ExportFormat
from .load import from_pretrained, resolve_device
from .origin import origin_of
from .reader import Checkpoint
from .report import ErrorMeter, ExportReport
from .save import save_merged
from .source import CheckpointError, Source
from .writer import (
    PROCESSOR_FILES,
    SHARD_BYTES,
    TOKENIZER_FILES,
    check_destination,
    copy_companions,
    staged,
    write_json,
    write_report,
    write_shards,
)


def quantize_checkpoint(
    name_or_path: str | os.PathLike[str],
    path: str | os.PathLike[str],
    scaling: str = "block",
    *,
    block_size: Sequence[int] = (128, 128),
    skip: Sequence[str] = (),
    device: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    trust_remote_code: bool = False,
) -> ExportReport:
    """Writes an FP8 copy of a checkpoint, holding one tensor and one output shard at a time.

    It takes the layers that `from_pretrained` would, and copies the rest.
    """
    check_destination(path)
    resolve_block_size((1, 1), scaling, block_size)
    checkpoint = Checkpoint(Source(name_or_path))
    if checkpoint.is_quantized:
        raise CheckpointError(f"{name_or_path} is FP8 already; `fp8lora export` converts it")
    shapes = _linear_shapes(checkpoint, skip, trust_remote_code)
    sizes = {name: math.prod(entry.shape) for name, entry in checkpoint.shards.entries.items()}
    if (share := sum(sizes[name] for name in shapes) / sum(sizes.values())) < 0.5:
        warnings.warn(
            f"only {share:.0%} of the parameters of {name_or_path} become FP8: embeddings, towers, "
            "skipped layers, stacked experts and other weights outside nn.Linear are copied as "
            "they are",
            stacklevel=2,
        )
    stored = ExportFormat((s, resolve_block_size(s, scaling, block_size)) for s in shapes.values())
    worker, meter = resolve_device(device), ErrorMeter()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name in tqdm(checkpoint.names, desc="Quantizing", unit="tensor", disable=None):
            tensor = checkpoint.read(name)
            checkpoint.shards.release()
            if name in shapes:
                exact = tensor.to(worker).float()
                tensor = weight = quantize(exact, scaling, block_size=block_size)
                meter.add(name, exact, weight.dequantize())
            yield name, tensor

    with staged(path) as directory:
        write_shards(directory, stored.flatten(tensors()), shard_bytes)
        config = checkpoint.config
        entry = {"quantization_config": stored.quantization_config(config)}
        write_json(directory / "config.json", config | entry)
        if generation := checkpoint.source.read_json("generation_config.json"):
            write_json(directory / "generation_config.json", generation)
        copy_companions(checkpoint.source, directory, with_code="auto_map" in config)
        report = meter.report("fp8")
        write_report(directory, report)
    return report


def _linear_shapes(
    checkpoint: Checkpoint, skip: Sequence[str], trust_remote_code: bool
) -> dict[str, Any]:
    """The weights to quantize, under the names that they have in the files."""
    config, _ = read_config(checkpoint, trust_remote_code=trust_remote_code)
    model = build_skeleton(config, trust_remote_code=trust_remote_code)
    names = select_layers(model, skip)
    weights = {f"{name}.weight": model.get_submodule(name).weight for name in names}
    if not weights:
        raise CheckpointError(f"{type(model).__name__} has no nn.Linear layer left to quantize")
    entries, shapes = checkpoint.shards.entries, {}
    stored = stored_names(model, checkpoint.names)
    present = {weight for name, weight in weights.items() if name in stored}
    for name, weight in weights.items():
        if name not in stored and weight in present:  # a shared layer is stored once
            continue
        if name not in stored or entries[stored[name]].shape != weight.shape:
            raise CheckpointError(
                f"config.json implies {name} {list(weight.shape)}, which the files do not hold"
            )
        shapes[stored[name]] = tuple(weight.shape)
    return shapes


def export_checkpoint(
    name_or_path: str | os.PathLike[str] | None,
    adapter: str | os.PathLike[str] | None,
    path: str | os.PathLike[str],
    format: str = "bf16",
    *,
    load_in_fp8: str | bool | None = None,
    skip: Sequence[str] = (),
    trust_remote_code: bool = False,
    **save_options: Any,
) -> ExportReport:
    """Merges an adapter, if one is given, into a checkpoint, on the CPU.

    Args:
        name_or_path: the base; by default, the one that the adapter names.
        load_in_fp8: first round a bf16 base with this scaling. By default, as the adapter's folder
            records it; with no record, the base stays as it is stored.
        skip: layers whose name contains one of these are neither rounded nor written as FP8.
        save_options: passed to `save_merged`.
    """
    check_destination(path)
    files = None if adapter is None else Adapter(adapter)
    recorded = files.base_options if files else {}
    if recorded.get("dtype") == "float32":  # it holds the stored values exactly, in twice the room
        del recorded["dtype"]
    if not (name := name_or_path or recorded.get("model")):
        raise ValueError("no base model: name one, or give an adapter that does")

    options: dict[str, Any] = {"device_map": "cpu", "trust_remote_code": trust_remote_code}
    if load_in_fp8 is not None:
        options["load_in_fp8"] = load_in_fp8
    elif "load_in_fp8" not in recorded:
        revision = None if name_or_path else recorded.get("revision")
        options["load_in_fp8"] = Checkpoint(Source(name, revision=revision)).is_quantized
    if skip:
        options["skip"] = skip
    # Beside `scaling` alone, the block size describes the output and not the base.
    if "block_size" in save_options and (load_in_fp8 or not save_options.get("scaling")):
        options["block_size"] = save_options["block_size"]
    if files is None:
        model = from_pretrained(name, **options)
    else:
        model = files.load(name_or_path, **options)
    origin = origin_of(model)
    # Into the cache, where `save_merged` looks.
    Source(origin.model, revision=origin.revision).matching([*TOKENIZER_FILES, PROCESSOR_FILES])
    return save_merged(model, path, format, skip=skip, **save_options)
