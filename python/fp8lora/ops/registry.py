"""Defines an op from its annotated Python implementation."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

library = torch.library.Library("fp8lora", "DEF")
public_kernels: list[str] = []  # the public ops that are no composition of others


def op(function: Function) -> Function:
    """Registers `torch.ops.fp8lora.<name>`. On meta tensors, it must only check and allocate.

    `torch.library.custom_op` would do, but its wrappers cost more than a decode GEMM takes.
    The function is returned as it is, for other implementations to call without a dispatch.
    """
    name = _define(function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8lora::{name}", partial(_on_meta, function), lib=library)
    if not name.startswith("_"):
        public_kernels.append(name)
    return function


def composite_op(function: Function) -> Function:
    """The same for a composition of other ops, which autograd and the compiler see through."""
    _define(function, "CompositeImplicitAutograd")
    return function


def _define(function: Callable[..., Any], dispatch_key: str) -> str:
    name, schema = function.__name__, torch.library.infer_schema(function, mutates_args=())
    library.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, function, dispatch_key)
    return name


def _on_meta(function: Callable[..., Any], *arguments: Any) -> Any:
    """The op's fake kernel, which tells the compiler its results' sizes and strides."""

    def like(device: torch.device | str, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), device=device)

    devices = {leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)}
    if len(devices) > 1:
        return function(*arguments)  # Its checks name the one that is elsewhere.
    results = function(*tree_map_only(Tensor, partial(like, "meta"), arguments))
    return tree_map_only(Tensor, partial(like, devices.pop()), results)
