"""`save_merged`: a model and its adapter, as one checkpoint for stock transformers and vLLM."""

import copy
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8lora.checkpoint import merge
from fp8lora.checkpoint.architecture import with_stored_names
from fp8lora.checkpoint.export_format import (
    ExportFormat,
    Shape,
    matrix_shape,
    quantize_matrices,
    selected_weights,
    writable_as_fp8,
)
from fp8lora.checkpoint.origin import origin_of
from fp8lora.checkpoint.published import Published
from fp8lora.checkpoint.report import ErrorMeter, ExportReport
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.checkpoint.writer import (
    SHARD_BYTES,
    copy_companions,
    staged,
    write_json,
    write_report,
    write_shards,
)
from fp8lora.tensor import FP8Tensor, resolve_block_size


def save_merged(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str = "bf16",
    *,
    scaling: str | None = None,
    block_size: Sequence[int] = (128, 128),
    skip: Sequence[str] = (),
    tokenizer: Any = None,
    shard_bytes: int = SHARD_BYTES,
) -> ExportReport:
    """Writes the model, with its active adapters merged in, to a new directory.

    Layers are merged one at a time in fp32, and the model is left as it was. What its class did
    not load from its checkpoint, such as towers or draft layers, is copied from there.

    Args:
        format: `"bf16"`, or `"fp8"`, which warns if rounding loses the adapter's change.
        scaling, block_size: for `"fp8"`. By default an FP8 model keeps its own scaling, and any
            other gets blocks.
        skip: layers whose name contains one of these are not written as FP8.
        tokenizer: saved with the model. By default, the one that `from_adapter` found, or
            else the files of the base model's.
    """
    if format not in ("bf16", "fp8"):
        raise ValueError(f"format must be 'bf16' or 'fp8', got {format!r}")
    if scaling is not None and format != "fp8":
        raise ValueError("scaling applies only to format='fp8'")
    base = merge.base_model(model)
    blocks, stored = {}, None
    if format == "fp8":
        weights = writable_as_fp8(base, selected_weights(base, skip))
        if not weights:
            raise ValueError(f"{type(base).__name__} has no nn.Linear layer to write as FP8")
        blocks = _plan_blocks(weights, scaling, block_size)
        stored = ExportFormat(base, weights, blocks)
    exporter = _Exporter(base, blocks, torch.bfloat16 if format == "bf16" else base.dtype)
    tensors, published = exporter.tensors(), Published.of(base)
    if published:
        tensors = published.complete(tensors, exporter.dtype)

    with staged(path) as directory, torch.no_grad():
        write_shards(directory, stored.flatten(tensors) if stored else tensors, shard_bytes)
        _write_configs(directory, exporter, published, stored)
        _write_tokenizer(directory, base, tokenizer)
        report = exporter.meter.report(format)
        write_report(directory, report)
    if report.warning:
        warnings.warn(report.warning, stacklevel=2)
    return report


def _plan_blocks(
    weights: dict[str, Tensor], scaling: str | None, block_size: Sequence[int]
) -> dict[str, Shape]:
    """The block size of each weight that will be written as FP8."""
    already = {name: w for name, w in weights.items() if isinstance(w, FP8Tensor)}
    if already and scaling is None:
        return {name: weight.block_size for name, weight in already.items()}
    return {
        name: resolve_block_size(matrix_shape(name, weight), scaling or "block", block_size)
        for name, weight in (already or weights).items()
    }


class _Exporter:
    """Yields the merged model's tensors, rounded for storage, and measures that rounding."""

    def __init__(self, model: Any, blocks: dict[str, Shape], dtype: torch.dtype) -> None:
        self.model, self.blocks, self.dtype = model, blocks, dtype
        self.meter = ErrorMeter()
        self.is_untied = False

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        def decoder_layer(item: tuple[str, Tensor]) -> str:
            return re.split(r"(?<=\d)\.", item[0], maxsplit=1)[0]

        # One stored tensor may be made of several of a decoder layer's, but never of two layers'.
        for _, group in itertools.groupby(self._model_tensors(), decoder_layer):
            yield from with_stored_names(self.model, dict(group)).items()

    def _model_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A tied weight is stored once, under the name that it is tied to.

        If an adapter has changed one side of a tie, the config can only undo them all.
        """
        seen: set[Tensor] = set()
        left_out: dict[str, Tensor] = {}
        copies = self.model.all_tied_weights_keys
        layers = sorted(merge.layers(self.model), key=lambda item: f"{item[0]}.weight" in copies)
        for prefix, layer in layers:
            plain = merge.without_adapters(layer)
            after = {} if plain is layer else merge.own_tensors(merge.merged(layer))
            for key, tensor in merge.own_tensors(plain).items():
                name = f"{prefix}.{key}" if prefix else key
                is_changed = key in after and not torch.equal(after[key], merge.to_fp32(tensor))
                if not is_changed:
                    if tensor in seen:
                        left_out[name] = tensor
                        continue
                    seen.add(tensor)
                self.is_untied |= name in copies
                yield name, self._round(name, tensor, after[key] if is_changed else None)
        if self.is_untied:
            for name, tensor in left_out.items():
                yield name, self._round(name, tensor, None).clone()

    def _round(self, name: str, original: Tensor, changed: Tensor | None) -> Tensor:
        block, is_fp8 = self.blocks.get(name), isinstance(original, FP8Tensor)
        precise = self.model._keep_in_fp32_modules_strict or ()
        dtype = torch.float32 if any(part in name for part in precise) else self.dtype
        if changed is None:
            is_stored_form = original.dtype == dtype and not is_fp8 and block is None
            keeps_bytes = is_fp8 and block == original.block_size  # type: ignore[attr-defined]
            if is_stored_form or keeps_bytes or not isinstance(original, nn.Parameter):
                return original.detach()
        base = merge.to_fp32(original)
        exact = base if changed is None else changed
        rounded = exact.to(dtype) if block is None else quantize_matrices(name, exact, block)
        self.meter.add(name, exact, merge.to_fp32(rounded), None if changed is None else base)
        return rounded


def _write_configs(
    directory: Path, exporter: _Exporter, published: Published | None, stored: ExportFormat | None
) -> None:
    model, config = exporter.model, copy.deepcopy(exporter.model.config)
    vars(config).pop("quantization_config", None)
    for section in (config, config.get_text_config()):
        section.dtype = exporter.dtype
        if exporter.is_untied:
            section.tie_word_embeddings = False
    config.architectures = [type(model).__name__]
    config.save_pretrained(directory)
    path = directory / "config.json"
    settings = json.loads(path.read_bytes())
    if published and published.is_multimodal:
        settings = published.config(config)
    if stored:
        settings["quantization_config"] = stored.quantization_config(settings)
    write_json(path, settings, sort_keys=True)
    if model.can_generate():
        # `save_pretrained` refuses harmless settings that published models really have.
        model.generation_config.to_json_file(directory / "generation_config.json")


def _write_tokenizer(directory: Path, model: Any, tokenizer: Any) -> None:
    origin = origin_of(model)
    tokenizer = origin.tokenizer if tokenizer is None else tokenizer
    has_code = hasattr(model.config, "auto_map")
    for subfolder in dict.fromkeys(["", origin.subfolder or ""]):
        try:
            files = Source(origin.model, subfolder, revision=origin.revision, local_files_only=True)
        except CheckpointError:  # the model was built in memory, or its directory is gone
            break
        copy_companions(files, directory, with_tokenizer=tokenizer is None, with_code=has_code)
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)
