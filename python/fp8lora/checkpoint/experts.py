"""Takes a checkpoint's experts to the device one at a time.

Most checkpoints store each expert's matrices apart, and transformers stacks them as it loads, in
the host's memory. Here it stacks stand-ins, which only note where the matrices are.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fp8lora.checkpoint.reader import check_bytes
from fp8lora.checkpoint.source import CheckpointError
from fp8lora.interop.experts import STACKS
from fp8lora.nn.experts import install_stacks
from fp8lora.tensor import FP8Stack, FP8Tensor

aten = torch.ops.aten

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")


class Unstacked(Tensor):
    """One stored matrix, or a stack whose `experts` are each some matrices, one below another."""

    experts: list[list[Tensor]]

    @classmethod
    def of(cls, experts: list[list[Tensor]], shape: Sequence[int], dtype: torch.dtype) -> Self:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self.experts = experts
        return self

    def read(self) -> Tensor:
        """What transformers would have made."""
        if self.dim() == 2:
            return self.experts[0][0].to(self.dtype)
        stack = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for expert, parts in zip(stack, self.experts, strict=True):
            for rows, part in zip(expert.split([len(p) for p in parts]), parts, strict=True):
                rows.copy_(part)
        return stack

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, (first, *others) = kwargs or {}, args
        if func in (aten.alias.default, aten.detach.default, aten._to_copy.default):
            return cls.of(first.experts, first.shape, kwargs.get("dtype") or first.dtype)
        if func in (aten.stack.default, aten.cat.default) and _are_alike(first):
            like, dim = first[0], others[0] if others else 0
            if (func, like.dim(), dim) == (aten.stack.default, 2, 0):
                return cls.of([t.experts[0] for t in first], (len(first), *like.shape), like.dtype)
            if (func, like.dim(), dim) == (aten.cat.default, 3, 1):
                count, n, k = like.shape
                experts = [[part for t in first for part in t.experts[e]] for e in range(count)]
                return cls.of(experts, (count, n * len(first), k), like.dtype)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    return all(isinstance(t, Unstacked) and t.shape == tensors[0].shape for t in tensors)


def check_experts(origin: str, names: Collection[str]) -> None:
    """Every expert of a layer must have the matrices that any other has."""
    numbers, leaves = defaultdict(set), defaultdict(set)
    for match in filter(None, map(_ONE_EXPERT.fullmatch, names)):
        numbers[match[1]].add(match[2])
        leaves[match[1]].add(match[3])
    wanted = (f"{at}.{n}.{leaf}" for at in numbers for n in numbers[at] for leaf in leaves[at])
    stored = set(names)
    if missing := next((name for name in wanted if name not in stored), None):
        raise CheckpointError(f"{origin} lacks {missing}")


def stand_in(name: str, tensor: Tensor) -> Tensor:
    """What transformers is given for a stored tensor."""
    is_expert = tensor.dim() == 2 and _ONE_EXPERT.fullmatch(name)
    return Unstacked.of([[tensor]], tensor.shape, tensor.dtype) if is_expert else tensor


def read_stand_ins(model: nn.Module, dim: int) -> None:
    """Puts their values in the place of those that are left, with this many dimensions."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, Unstacked) and weight.dim() == dim:
                values = weight.read()
                setattr(module, name, nn.Parameter(values, not isinstance(values, FP8Tensor)))


def stored_matrices(weight: Tensor) -> list[Tensor]:
    """The checkpoint's tensors behind a parameter."""
    if isinstance(weight, Unstacked):
        return [part for parts in weight.experts for part in parts]
    return [weight]


def on_device(weight: Tensor, parts: int, device: torch.device) -> Iterator[Sequence[Any]]:
    if isinstance(weight, Unstacked):
        return ([part.to(device, weight.dtype) for part in own] for own in weight.experts)
    return (expert.to(device).chunk(parts) for expert in weight.detach())


def adopt_experts(name: str, module: Any, device: torch.device) -> None:
    """Keeps the bytes of a layer's experts, if all of them are stored as FP8."""
    weights = {leaf: getattr(module, leaf) for leaf in STACKS}
    if not all(isinstance(m, FP8Tensor) for w in weights.values() for m in stored_matrices(w)):
        return
    for leaf, weight in weights.items():
        if isinstance(weight, Unstacked):
            try:
                weights[leaf] = FP8Stack.join(on_device(weight, 1, device), len(weight))
            except ValueError as error:
                raise CheckpointError(f"{name}.{leaf}: {error}") from None
        else:
            weights[leaf] = weight.detach().to(device).contiguous()
        check_bytes(f"{name}.{leaf}", weights[leaf])
    install_stacks(module, weights)
