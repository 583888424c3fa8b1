"""What can be hung on a module or swapped in it, and a quick way to notice that it was."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hooks(module: nn.Module) -> list[Any]:
    return [hook for kind in _HOOKS for hook in getattr(module, kind).values()]


def is_observed(module: nn.Module) -> bool:
    """Whether something expects this module to be called: a hook, or a replaced `forward`.

    transformers' recording hook does not count: inside a layer, only `output_attentions` needs it.
    """
    names = [getattr(hook, "__name__", None) for hook in hooks(module)]
    return "forward" in module.__dict__ or any(name != "output_capturing_hook" for name in names)


def keeps_graph() -> bool:
    """Whether the running backward was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


class Snapshot:
    """Everything that a module's descendants are, by identity, apart from their tensors' values.

    Comparing takes a few passes in C, where reading the modules again would take a millisecond.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = [module for module in root.modules() if module is not root]
        parameters = list(root.parameters())
        self._plain = [p for p in parameters if type(p) in (Tensor, nn.Parameter)]
        # A subclass keeps its data in attributes, and is slow to ask for anything else.
        self._wrappers = [p for p in parameters if type(p) not in (Tensor, nn.Parameter)]
        self._views: list[Collection[Any]] = [root._modules.values()]
        self._views += [vars(wrapper).values() for wrapper in self._wrappers]
        for module in self._modules:
            self._views.append(vars(module).values())
            for name, value in vars(module).items():
                if isinstance(value, dict) and (name in _HOOKS or not name.endswith("hooks")):
                    self._views.append(value.values())
                elif isinstance(value, list):
                    self._views.append(value)
        self._taken = self._sizes(), list(self._objects())

    def is_current(self) -> bool:
        sizes, objects = self._taken
        return sizes == self._sizes() and all(map(is_, objects, self._objects()))

    def _sizes(self) -> list[int]:
        return [*map(len, self._views), *map(Tensor.numel, self._plain)]

    def _objects(self) -> Iterable[Any]:
        return chain(
            chain.from_iterable(filter(None, self._views)),
            map(type, self._modules),
            map(vars, self._wrappers),
            map(attrgetter("requires_grad"), self._plain),
            map(attrgetter("dtype"), self._plain),
        )
