"""What can be hung on a module or swapped in it, and a quick way to notice that it was."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hooks(module: nn.Module) -> list[Any]:
    return [hook for kind in _HOOKS for hook in getattr(module, kind).values()]


def is_observed(module: nn.Module) -> bool:
    """Whether something expects this module to be called: a hook, or a replaced `forward`.

    transformers' recording hook does not count: a plan calls a router's `recorder`, and gives way
    to `output_attentions`.
    """
    return "forward" in module.__dict__ or not all(map(_records, hooks(module)))


def recorder(module: nn.Module) -> Callable[[Tensor], None] | None:
    """Hands transformers a tensor as the module's output, if it has ever asked for those."""
    hook = next(filter(_records, hooks(module)), None)
    return partial(hook, module, ()) if hook else None


def _records(hook: Any) -> bool:
    return getattr(hook, "__name__", None) == "output_capturing_hook"


class ReplacedForward:
    """`function`, as one module's `forward`. Unlike a bound closure it can be pickled, and it does
    not keep a deleted module's memory until the next garbage collection."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module, self._function = weakref.ref(module), function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers and `generate` read it to learn which inputs a model takes."""
        module: Any = self._module()
        return inspect.signature(MethodType(type(module).forward, module))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self._function)


@contextmanager
def attribute_set(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Leaves the module as it was, whether the attribute was its own, its class's or absent."""
    attributes = vars(module)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


@contextmanager
def next_call_replaced(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """`function` takes the next call to `module`. Unlike a replaced `forward`, it runs no hooks."""

    def once(x: Tensor) -> Tensor:
        replacement.close()
        return function(x)

    with ExitStack() as replacement:
        replacement.enter_context(attribute_set(module, "_compiled_call_impl", once))
        yield


def keeps_graph() -> bool:
    """Whether the running backward was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


class Snapshot:
    """Everything that a module's descendants are, apart from their tensors' values.

    Comparing takes a few passes in C, where reading the modules again would take a millisecond.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = [module for module in root.modules() if module is not root]
        self._containers: list[Any] = [root._modules, root._buffers]
        for module in self._modules:
            if isinstance(module, nn.ModuleDict | nn.ParameterDict):  # never called
                self._containers.append(module._modules)
                continue
            self._containers += [vars(module)] + [
                value
                for name, value in vars(module).items()
                if isinstance(value, dict | list) and (name in _HOOKS or "hooks" not in name)
            ]
        self._own = vars(root)  # and not `root`, which this must not keep alive
        self._numbers = [name for name, value in self._own.items() if type(value) in (int, float)]
        parameters = list(root.parameters())
        self._plain = [p for p in parameters if type(p) in (Tensor, nn.Parameter)]
        # A subclass keeps its data in attributes, and is slow to ask for anything else.
        self._wrappers = [p for p in parameters if type(p) not in (Tensor, nn.Parameter)]
        # Comparing two different tensors would compare their values, so those go by identity.
        self._containers += map(vars, self._wrappers)
        self._by_identity = [c.values() for c in self._containers if _holds_tensors(c)]
        self._containers = [c for c in self._containers if not _holds_tensors(c)]
        self._copies = [copy(container) for container in self._containers]
        self._objects, self._facts = list(self._identities()), self._read_facts()

    def is_current(self) -> bool:
        if self._facts != self._read_facts() or not all(
            map(is_, self._objects, self._identities())
        ):
            return False
        return self._containers == self._copies

    def _identities(self) -> Iterable[Any]:
        return chain(chain.from_iterable(self._by_identity), map(vars, self._wrappers))

    def _read_facts(self) -> list[Any]:
        return [
            *map(self._own.get, self._numbers),
            *map(type, self._modules),
            *map(len, self._by_identity),
            *map(attrgetter("requires_grad", "dtype", "nbytes"), self._plain),
        ]


def _holds_tensors(container: Any) -> bool:
    return isinstance(container, dict) and any(isinstance(v, Tensor) for v in container.values())
