"""Lends transformers' modules, in which tokens meet, a forward for packed rows."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Must also cover the backward pass, in which gradient checkpointing runs them again."""
    stock: dict[nn.Module, type] = {module: type(module) for module in forwards}
    try:
        for module, cls in stock.items():
            # `train()` may discard an instance's `forward`.
            module.__class__ = _packed_class(cls, forwards[module])
        yield
    finally:
        for module, cls in stock.items():
            module.__class__ = cls


@functools.cache
def _packed_class(stock: type, forward: Callable[..., Any]) -> type:
    members = {"forward": forward, "fp8lora_stock": stock, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)


def stock_class(module: nn.Module) -> Any:
    """Its class outside `with_forwards`."""
    return getattr(type(module), "fp8lora_stock", type(module))
