"""The global generators of `random`, numpy and torch, which a user's code may draw from."""

import random
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def generators_position() -> Hashable:
    """Equal for equal draws from equal seeds. It moves the generators on."""
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()


@contextmanager
def generators_kept() -> Iterator[None]:
    """Whatever is seeded or drawn within it, they go on afterwards from where they were."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
