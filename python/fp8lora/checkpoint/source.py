"""Finds a checkpoint's files, in a directory or on the Hugging Face Hub."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from fp8lora.guards.nesting import nests_deeper_than
from fp8lora.guards.terminal import printable

MAX_JSON_BYTES = 128 * 2**20  # the largest published shard indexes are about a tenth of this
MAX_JSON_DEPTH = 64

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class CheckpointError(ValueError):
    """A checkpoint that cannot be read faithfully. The message names the file, tensor or field."""

    def __str__(self) -> str:
        return printable(super().__str__())  # those names come from someone else's files


def parse_json(text: str | bytes, origin: object) -> dict[str, Any]:
    """A JSON object; bytes may be UTF-8 or UTF-16, with or without a byte order mark."""
    too_deep = CheckpointError(f"{origin} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, not a {type(value).__name__}")
    if nests_deeper_than(value, MAX_JSON_DEPTH):
        raise too_deep
    return value


class Source:
    """The files of one checkpoint. A Hub file is downloaded when it is first asked for."""

    def __init__(
        self, name_or_path: str | os.PathLike[str], subfolder: str = "", **hub_options: Any
    ) -> None:
        self.name = os.path.expanduser(name_or_path)
        self._subfolder = Path(subfolder or "")
        self._hub_options = hub_options
        self._is_local = os.path.isdir(self.name)
        if os.path.isfile(self.name):
            raise CheckpointError(f"{self.name} is a file; give the directory that holds it")
        if not self._is_local:
            try:
                huggingface_hub.utils.validate_repo_id(self.name)
            except ValueError:
                raise CheckpointError(f"{self.name} is not a directory or a Hub name") from None

    @property
    def revision(self) -> str | None:
        """The commit that a Hub checkpoint's files come from, once one has been found."""
        return None if self._is_local else self._hub_options.get("revision")

    @property
    def folder(self) -> str | None:
        """Where `config.json` lies on this machine."""
        config = self.find("config.json")
        return None if config is None else os.path.abspath(config.parent)

    def find(self, filename: str) -> Path | None:
        relative = self._subfolder / filename
        if self._is_local:
            path = Path(self.name, relative)
            return path if path.is_file() else None
        try:
            path = Path(
                huggingface_hub.hf_hub_download(self.name, relative.as_posix(), **self._hub_options)
            )
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise CheckpointError(f"{self.name} is not a directory, and: {error}") from error
        # The cache names a snapshot after its commit: take every later file from the same one.
        self._hub_options["revision"] = path.parents[len(relative.parts) - 1].name
        return path

    def matching(self, patterns: Sequence[str]) -> list[Path]:
        """The top-level files whose names match, or those at hand if the Hub cannot be asked."""
        if not self._is_local:
            wanted = [(self._subfolder / pattern).as_posix() for pattern in patterns]
            with suppress(errors.LocalEntryNotFoundError):
                huggingface_hub.snapshot_download(
                    self.name, allow_patterns=wanted, **self._hub_options
                )
        folder = self.folder
        found = {path for p in patterns for path in Path(folder).glob(p)} if folder else ()
        return sorted(path for path in found if path.is_file())

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is larger than {MAX_JSON_BYTES // 2**20} MiB")
        return parse_json(path.read_bytes(), path)
