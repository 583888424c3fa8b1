"""A folder's checksums, in the format that `sha256sum --check` reads."""

import hashlib
import re
from pathlib import Path

CHECKSUM_FILE = "SHA256SUMS"


class DamageError(ValueError):
    """A file is not what was written."""


def write_checksums(folder: Path) -> None:
    files = sorted(p for p in folder.rglob("*") if p.is_file() and p.name != "README.md")
    lines = [f"{_digest(path)}  {path.relative_to(folder).as_posix()}\n" for path in files]
    (folder / CHECKSUM_FILE).write_text("".join(lines), encoding="utf-8", newline="\n")


def verify_checksums(folder: Path, only: str | None = None) -> set[str]:
    """Checks every listed file, or the one named `only`. Returns the names on the list."""
    path = folder / CHECKSUM_FILE
    if not path.is_file():
        raise DamageError(f"{path} is missing")
    digests = {}
    for line in path.read_bytes().decode(errors="replace").splitlines():
        match = re.fullmatch(r"([0-9a-f]{64}) [ *]([^/\0][^\0]*)", line)
        if not match or ".." in Path(match[2]).parts:
            raise DamageError(f"{path} is damaged")
        digests[match[2]] = match[1]
    for name, digest in digests.items():
        if only not in (None, name):
            continue
        if not (folder / name).is_file():
            raise DamageError(f"{folder / name} is missing")
        if _digest(folder / name) != digest:
            raise DamageError(f"{folder / name} is damaged: it does not match {CHECKSUM_FILE}")
    return set(digests)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
