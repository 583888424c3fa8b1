"""A checkpoint's tensors, by name, across its safetensors files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fp8lora.checkpoint.source import MAX_JSON_BYTES, CheckpointError, Source, parse_json


@dataclass(frozen=True)
class Entry:
    path: Path
    dtype: str  # safetensors' name for it, such as "BF16" or "F8_E4M3"
    shape: tuple[int, ...]


def _shard_paths(source: Source, variant: str | None) -> tuple[list[Path], list[str]]:
    """The files, and the tensors that their index promises."""
    infix = f".{variant}" if variant else ""
    if single := source.find(f"model{infix}.safetensors"):
        return [single], []
    index_name = f"model.safetensors.index{infix}.json"
    index = source.read_json(index_name)
    if index is None:
        raise CheckpointError(
            f"{source.name} has neither model{infix}.safetensors nor {index_name}. Pickled weights "
            "(.bin, .pt) are never read: convert them to safetensors first"
        )
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index_name}: weight_map must map tensor names to file names")
    paths: dict[str, Path] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(f"{index_name} puts {name} in {file!r}, outside the checkpoint")
        if file not in paths:
            if (path := source.find(file)) is None:
                raise CheckpointError(f"{source.name} lacks {file}, which should hold {name}")
            paths[file] = path
    return list(paths.values()), list(weight_map)


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(f"{path} {_diagnose(path, error)}") from None


def _diagnose(path: Path, error: Exception) -> str:
    """Why safetensors refuses a file, in terms of its tensors where that is possible."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            return "is a Git LFS pointer, not the weights: run `git lfs pull`"
        length = int.from_bytes(start, "little")
        if length > min(size - 8, MAX_JSON_BYTES):
            return f"is cut off or damaged: its {size} bytes hold no whole safetensors header"
        header = parse_json(file.read(length), f"the header of {path}")
    for name, fields in header.items():
        match fields:
            case {"data_offsets": [_, int(end)]} if 8 + length + end > size:
                return f"is cut off at {size} bytes, before the end of {name}: fetch it again"
            case {"dtype": str(dtype)} if dtype in str(error).partition("expected")[0]:
                return f"stores {name} as {dtype}, which is not supported"
    return f"is damaged: {error}"


class Shards:
    """Tensors are memory-mapped: reading one costs no memory until its values are used."""

    def __init__(self, source: Source, variant: str | None = None) -> None:
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        self._open_files: dict[Path, Any] = {}
        paths, promised = _shard_paths(source, variant)
        for path in paths:
            file = self._open(path)
            self.metadata.update(file.metadata() or {})
            for name in file.keys():  # noqa: SIM118  (not a dict)
                if name in self.entries:
                    raise CheckpointError(f"{name} is in {self.entries[name].path} and in {path}")
                stored = file.get_slice(name)
                self.entries[name] = Entry(path, stored.get_dtype(), tuple(stored.get_shape()))
        for name in promised:
            # torchao's index may name a weight that is stored in parts, described by the metadata.
            if name not in self.entries and name not in self.metadata:
                raise CheckpointError(f"{name} is in the index of {source.name}, but in no shard")

    def _open(self, path: Path) -> Any:
        if path not in self._open_files:
            self._open_files[path] = open_tensors(path)
        return self._open_files[path]

    def read(self, name: str) -> torch.Tensor:
        return self._open(self.entries[name].path).get_tensor(name)

    def release(self) -> None:
        """Lets the pages read so far leave memory, once their tensors are gone."""
        self._open_files.clear()
