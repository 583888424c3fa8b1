"""Data order and seeds as pure functions of the step, so that resuming has nothing to restore."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """A 31-bit seed, unrelated to that of any other `parts`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little") >> 1


def batch_indices(batch: int, batch_size: int, rows: int, seed: int | None) -> list[int]:
    """The rows of a batch. Epochs follow each other with no gap, unshuffled if `seed` is None."""
    places = (divmod(n, rows) for n in range(batch * batch_size, (batch + 1) * batch_size))
    return [i if seed is None else int(_permutation(rows, seed, epoch)[i]) for epoch, i in places]


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, which Generator's may.
    return np.random.RandomState(derive_seed(seed, "epoch", epoch)).permutation(rows)


def fingerprint(sequences: Iterable[list[int]]) -> str:
    digest = hashlib.sha256()
    for ids in sequences:
        digest.update(np.array([len(ids), *ids], dtype="<i8").tobytes())
    return digest.hexdigest()
