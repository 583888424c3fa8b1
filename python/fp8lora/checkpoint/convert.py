"""From one checkpoint on disk to another: what `fp8lora quantize` and `fp8lora export` do."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from fp8lora.checkpoint.adapter import Adapter
from fp8lora.checkpoint.architecture import build_skeleton, model_names, read_config
from fp8lora.checkpoint.export_format import (
    ExportFormat,
    matrix_shape,
    quantize_matrices,
    selected_weights,
    writable_as_fp8,
)
from fp8lora.checkpoint.formats import DEFERRED_FIELD, DeferredExperts
from fp8lora.checkpoint.load import from_pretrained
from fp8lora.checkpoint.origin import origin_of
from fp8lora.checkpoint.reader import Checkpoint
from fp8lora.checkpoint.report import ErrorMeter, ExportReport
from fp8lora.checkpoint.save import save_merged
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.checkpoint.writer import (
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
from fp8lora.guards.device import resolve_device
from fp8lora.models.selection import warn_of_unquantized_experts
from fp8lora.tensor import resolve_block_size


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

    It takes the layers that `from_pretrained` would, and copies the rest. Experts that other
    readers cannot take as FP8 are copied too, and marked for `from_pretrained` to quantize.
    """
    check_destination(path)
    resolve_block_size((1, 1), scaling, block_size)
    checkpoint = Checkpoint(Source(name_or_path))
    if checkpoint.is_quantized:
        raise CheckpointError(f"{name_or_path} is FP8 already; `fp8lora export` converts it")
    config, _ = read_config(checkpoint, trust_remote_code=trust_remote_code)
    model = build_skeleton(config, trust_remote_code=trust_remote_code)
    weights = selected_weights(model, skip)
    warn_of_unquantized_experts(model, skip, selected=weights.keys())
    writable = writable_as_fp8(model, weights)
    selected = _stored_as(model, checkpoint, writable)
    deferred = {n.rpartition(".")[0] for n in weights.keys() - writable if weights[n].dim() == 3}
    sizes = {name: math.prod(entry.shape) for name, entry in checkpoint.shards.entries.items()}
    share = sum(sizes[name] for name in selected) / sum(sizes.values())
    if share < 0.5 and not deferred:
        warnings.warn(
            f"only {share:.0%} of the parameters of {name_or_path} become FP8: embeddings, towers, "
            "skipped layers and weights outside nn.Linear and plain experts are copied as they are",
            stacklevel=2,
        )
    blocks = {
        name: resolve_block_size(matrix_shape(name, weights[name]), scaling, block_size)
        for name in selected.values()
    }
    stored = ExportFormat(model, weights, blocks)
    worker, meter = resolve_device(device), ErrorMeter()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name in tqdm(checkpoint.names, desc="Quantizing", unit="tensor", disable=None):
            tensor = checkpoint.read(name)
            checkpoint.shards.release()
            if own_name := selected.get(name):
                exact = tensor.to(worker).float()
                tensor = weight = quantize_matrices(own_name, exact, blocks[own_name])
                meter.add(name, exact, weight.dequantize())
            yield name, tensor

    with staged(path) as directory:
        write_shards(directory, stored.flatten(tensors()), shard_bytes)
        config = checkpoint.config
        entry = {"quantization_config": stored.quantization_config(config)}
        if deferred:
            experts = DeferredExperts(sorted(deferred), scaling, tuple(block_size))
            entry[DEFERRED_FIELD] = experts._asdict()
        write_json(directory / "config.json", config | entry)
        if generation := checkpoint.source.read_json("generation_config.json"):
            write_json(directory / "generation_config.json", generation)
        copy_companions(checkpoint.source, directory, with_code="auto_map" in config)
        report = meter.report("fp8")
        write_report(directory, report)
    return report


def _stored_as(model: Any, checkpoint: Checkpoint, weights: dict[str, Tensor]) -> dict[str, str]:
    """The stored tensors behind `weights`, each with the name of its parameter."""
    if not weights:
        raise CheckpointError(f"{type(model).__name__} has no nn.Linear layer left to quantize")
    sources: dict[str, list[str]] = {}
    for stored, spellings in model_names(model, checkpoint.names):
        for name in spellings & weights.keys():
            sources.setdefault(name, []).append(stored)
    present = {weights[name] for name in sources}
    for name, weight in weights.items():
        if name not in sources and weight in present:  # a shared layer is stored once
            continue
        shapes = [checkpoint.shards.entries[stored].shape for stored in sources.get(name, ())]
        matrix = matrix_shape(name, weight)
        if shapes not in ([weight.shape], [matrix] * (weight.numel() // math.prod(matrix))):
            raise CheckpointError(
                f"config.json implies {name} {list(weight.shape)}, which the files do not hold"
            )
    return {stored: name for name in sources for stored in sources[name]}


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
    recorded.pop("kv_cache", None)  # It changes no weight.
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
