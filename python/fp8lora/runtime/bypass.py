"""From a layer's modules to the parts that stand for them.

A plan does not call these modules, so each of them must be exactly what was declared.
"""

from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fp8lora.interop import experts
from fp8lora.interop.lora import active_adapters, why_not_packable
from fp8lora.interop.modules import is_observed
from fp8lora.interop.packed import stock_class
from fp8lora.models import family as declared
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.runtime.feed_forward.mixture import Stacks
from fp8lora.runtime.parts import AnyLinear, Linear, NarrowLinear, Norm
from fp8lora.runtime.run import Stretch
from fp8lora.runtime.storage import share_quantized_input
from fp8lora.tensor import FP8Tensor


class Unfusable(Exception):
    """Says why a layer must run its own modules, and what would change that."""


class Bypass:
    """Paths are below `layer`. `classes` are the linear and LoRA layers that a part can stand for.
    `activations`, if given, takes the place of the weights' own mode.

    Attributes:
        frozen: The tensors so far that are not FP8.
        gemms: The modules behind each place on a tape so far.
    """

    def __init__(
        self,
        layer: nn.Module,
        family: declared.Family,
        classes: Sequence[type],
        activations: str | None = None,
    ) -> None:
        self._layer, self._family, self._classes = layer, family, classes
        self._activations = activations
        self.frozen: list[Tensor] = []
        self.gemms: list[list[nn.Module]] = []

    def module(self, path: str, *, with_children: bool = False) -> Any:
        module = self._layer.get_submodule(path)
        for name, own in module.named_modules(prefix=path) if with_children else [(path, module)]:
            if not isinstance(own, nn.ModuleDict | nn.ParameterDict) and is_observed(own):
                raise Unfusable(f"its {name} has a hook or a replaced forward")
        return module

    def stock(self, path: str, class_name: str, *, unwraps: bool = False) -> Any:
        """transformers' own module. With `unwraps`, its parameters may have adapters."""
        module = experts.unwrap(self.module(path))[0] if unwraps else self.module(path)
        if not self._family.defines(stock_class(module), class_name):
            raise Unfusable(
                f"its {path} is a {type(module).__name__}, where transformers' own {class_name} "
                "was expected"
            )
        return module

    def keep_frozen(self, path: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            raise Unfusable(
                f"its {path} requires a gradient: add an adapter, which freezes it, or call "
                "requires_grad_(False)"
            )
        self.frozen.append(tensor)
        return tensor

    def norm(self, part: declared.Norm, prefix: str = "") -> Norm:
        path = prefix + part.attribute
        norm = Norm.of(self.stock(path, part.class_name), part.offset)
        self.keep_frozen(path, norm.weight)
        return norm

    def unweighted_norm(self, part: declared.Norm, prefix: str, weight: Tensor) -> Norm:
        """For a module that has no `weight` of its own."""
        module = self.stock(prefix + part.attribute, part.class_name)
        if hasattr(module, "weight"):
            raise Unfusable(f"its {prefix}{part.attribute} has a weight")
        return Norm.of(module, 0.0, weight)

    def any_linear(self, name: str) -> AnyLinear:
        is_fp8 = isinstance(getattr(self.module(name), "weight", None), FP8Tensor)
        return AnyLinear((self.linear if is_fp8 else self.narrow_linear)("", [name]))

    def linear(self, parent: str, names: Sequence[str]) -> Linear:
        paths = _paths(parent, names)
        layers = [self.module(path, with_children=True) for path in paths]
        bases = [self._fp8_base(path, layer) for path, layer in zip(paths, layers, strict=True)]
        weights = [base.weight for base in bases]
        biases = [
            self.keep_frozen(f"{path}.bias", base.bias)
            for path, base in zip(paths, bases, strict=True)
            if base.bias is not None
        ]
        if not share_quantized_input(weights) or len(biases) not in (0, len(weights)):
            raise Unfusable(f"its {', '.join(names)} differ in quantization or bias")
        return Linear(
            self._place(layers), weights, biases, self._activations or weights[0].activations
        )

    def narrow_linear(
        self, parent: str, names: Sequence[str], kind: Any = nn.Linear
    ) -> NarrowLinear:
        found = [self._narrow(path, kind) for path in _paths(parent, names)]
        layers, weights = zip(*found, strict=True)
        is_adapted = any(isinstance(layer, LoraLayer) for layer in layers)
        return NarrowLinear(self._place(list(layers) if is_adapted else []), weights)

    def stacks(self, path: str) -> Stacks:
        module, wrappers = experts.unwrap(self.module(path, with_children=True))
        if not experts.has_fp8_experts(module):
            raise Unfusable(f"its {path} are not FP8")
        if reason := experts.why_not_fused(module):
            raise Unfusable(f"its {path} have been changed: {reason}")
        for wrapper in wrappers.values():
            self._base(path, wrapper)
        gate_up, down = map(self._place, experts.stack_gemms(wrappers))
        settings = experts.settings_of(module)
        settings = settings._replace(activations=self._activations or settings.activations)
        return Stacks((gate_up, down), experts.stored_tensors(module), settings)

    def stretch(self, *sublayers: Any) -> Stretch:
        parts = parts_of(list(sublayers))
        own = {i for p in parts for i in (p.indices if isinstance(p, Stacks) else [p.index])}
        gemms = [gemm if index in own else [] for index, gemm in enumerate(self.gemms)]
        return Stretch(sublayers, PackedAdapters(gemms, with_dropout=True))

    def _narrow(self, path: str, kind: Any) -> tuple[Any, Tensor]:
        """The layer, with any adapters, and its frozen weight."""
        layer = self.module(path, with_children=True)
        base = self._base(path, layer)
        has_bias = getattr(base, "bias", None) is not None
        if type(base) is not kind or isinstance(base.weight, FP8Tensor) or has_bias:
            raise Unfusable(f"its {path} is not a plain {kind.__name__} with no bias")
        if layer is not base and layer.merged and layer.disable_adapters:
            raise Unfusable(f"the adapter of its {path} is merged, and has to be taken out")
        return layer, self.keep_frozen(path, base.weight)

    def _place(self, layers: list[Any]) -> int:
        self.gemms.append(layers)
        return len(self.gemms) - 1

    def _fp8_base(self, path: str, layer: Any) -> Any:
        base = self._base(path, layer)
        if isinstance(base, nn.Linear) and not isinstance(base.weight, FP8Tensor):
            raise Unfusable(f"its {path} is not FP8")
        if type(base) not in self._classes or isinstance(base, LoraLayer):
            raise Unfusable(f"its {path} is a {type(base).__name__}")
        return base

    def _base(self, path: str, layer: Any) -> Any:
        """The frozen layer, under any adapters."""
        if not isinstance(layer, LoraLayer):
            return layer
        if type(layer) not in self._classes:
            raise Unfusable(f"its {path} is a {type(layer).__name__}")
        if reason := why_not_packable(layer):
            raise Unfusable(reason)
        for lora in active_adapters(layer):
            if type(lora.dropout) not in (nn.Identity, nn.Dropout):
                raise Unfusable(f"the dropout of its {path} is a {type(lora.dropout).__name__}")
        return layer.base_layer


def _paths(parent: str, names: Sequence[str]) -> list[str]:
    return [f"{parent}.{name}" if parent else name for name in names]


def parts_of(whole: Any) -> Iterator[Linear | NarrowLinear | Stacks]:
    """All that has a place on a tape, in a sublayer or a list of them."""
    if isinstance(whole, Linear | NarrowLinear | Stacks):
        yield whole
    elif isinstance(whole, list) or is_dataclass(whole):
        for inner in whole if isinstance(whole, list) else vars(whole).values():
            yield from parts_of(inner)
