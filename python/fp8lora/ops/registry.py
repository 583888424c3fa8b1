"""Defines an op from its annotated Python implementation and its fake kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

library = torch.library.Library("fp8lora", "DEF")
public_kernels: list[str] = []  # the public ops that are no composition of others


def op(fake: Callable[..., Any] | None) -> Callable[[Function], Function]:
    """Registers `torch.ops.fp8lora.<name>`; with no `fake`, as a composition of other ops.

    `torch.library.custom_op` would do, but its wrappers cost more than a decode GEMM takes.
    The function is returned as it is, for other implementations to call without a dispatch.
    """

    def register(function: Function) -> Function:
        name = function.__name__
        schema = torch.library.infer_schema(function, mutates_args=())
        library.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
        if fake is None:
            library.impl(name, function, "CompositeImplicitAutograd")
        else:
            library.impl(name, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"fp8lora::{name}", fake, lib=library)
            if not name.startswith("_"):
                public_kernels.append(name)
        return function

    return register
