"""From a layer and its declaration to a plan, or to the reason why there can be none.

A plan bypasses the layer's modules, so each of them must be exactly what was declared.
"""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from ..interop.lora import active_adapters, why_not_packable
from ..interop.modules import is_observed
from ..models import family as declared
from ..tensor import FP8Tensor
from .adapters import PackedAdapters
from .attention import AttentionInput, AttentionOutput
from .mlp import GatedMLP
from .parts import Linear, Norm
from .plan import Plan
from .storage import share_quantized_input


class Unfusable(Exception):
    """Says why a layer must run its own modules, and what would change that."""


def bind(layer: nn.Module, family: declared.Family, linear_classes: Sequence[type]) -> Plan:
    """`linear_classes` are the plain and LoRA layers whose `forward` a projection can stand for."""
    assert family.layer is not None
    for name, module in layer.named_modules():
        is_called = name and not isinstance(module, nn.ModuleDict | nn.ParameterDict)
        if is_called and is_observed(module):
            raise Unfusable(f"its {name} has a hook or a replaced forward")
    binder = _Binder(layer, family, linear_classes)
    mixer = family.layer.mixer
    before, output = binder.attention(mixer)
    after = output, binder.gated_mlp(family.layer.feed_forward)
    qkv, *others = binder.gemms
    adapters = (
        PackedAdapters(gemms, with_dropout=True) for gemms in (binder.gemms, [qkv], [[], *others])
    )
    return Plan(
        before_attention=before,
        attention=layer.get_submodule(mixer.attribute),
        window=mixer.window,
        after_attention=after,
        gemms=binder.gemms,
        adapters=next(adapters),
        adapters_before=next(adapters),
        adapters_after=next(adapters),
        dtype=binder.dtype(),
    )


class _Binder:
    def __init__(
        self, layer: nn.Module, family: declared.Family, linear_classes: Sequence[type]
    ) -> None:
        self._layer, self._family, self._linear_classes = layer, family, linear_classes
        self._frozen: list[Tensor] = []
        self.gemms: list[list[nn.Module]] = []

    def attention(self, part: declared.Attention) -> tuple[AttentionInput, AttentionOutput]:
        module = self._stock(part.attribute, part.class_name)
        q_norm = k_norm = None
        eps = 0.0
        if part.head_norms:
            (q_norm, eps), (k_norm, k_eps) = (
                self._norm(norm, f"{part.attribute}.") for norm in part.head_norms
            )
            if eps != k_eps:
                raise Unfusable("its query and key norms differ in epsilon")
        qkv = self._linear(part.attribute, part.qkv)
        q_heads = getattr(module, part.qkv[0]).out_features // module.head_dim
        before = AttentionInput(self._norm(part.norm), qkv, q_norm, k_norm, eps, q_heads)
        return before, AttentionOutput(self._linear(part.attribute, [part.output]))

    def gated_mlp(self, part: declared.GatedMLP) -> GatedMLP:
        activation = getattr(self._stock(part.attribute, part.class_name), part.activation)
        if type(activation) not in (SiLUActivation, nn.SiLU):
            raise Unfusable(f"its activation is a {type(activation).__name__}, not SiLU")
        gate_up = self._linear(part.attribute, part.gate_up)
        return GatedMLP(self._norm(part.norm), gate_up, self._linear(part.attribute, [part.down]))

    def dtype(self) -> torch.dtype:
        dtypes = {tensor.dtype for tensor in self._frozen}
        if len(dtypes) > 1 or (self._frozen[0].is_cuda and dtypes != {torch.bfloat16}):
            raise Unfusable("it is not wholly in bfloat16: load it with dtype=torch.bfloat16")
        return dtypes.pop()

    def _stock(self, path: str, class_name: str) -> Any:
        module = self._layer.get_submodule(path)
        if not self._family.defines(type(module), class_name):
            raise Unfusable(
                f"its {path} is a {type(module).__name__}, where transformers' own {class_name} "
                "was expected"
            )
        return module

    def _keep_frozen(self, path: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            raise Unfusable(f"its {path} is being trained, and only adapters can be")
        self._frozen.append(tensor)
        return tensor

    def _norm(self, part: declared.Norm, prefix: str = "") -> Norm:
        path = prefix + part.attribute
        module = self._stock(path, part.class_name)
        return Norm(self._keep_frozen(path, module.weight), module.variance_epsilon)

    def _linear(self, parent: str, names: Sequence[str]) -> Linear:
        paths = [f"{parent}.{name}" for name in names]
        layers = [self._layer.get_submodule(path) for path in paths]
        bases = [self._base(path, layer) for path, layer in zip(paths, layers, strict=True)]
        weights = [base.weight for base in bases]
        biases = [
            self._keep_frozen(f"{path}.bias", base.bias)
            for path, base in zip(paths, bases, strict=True)
            if base.bias is not None
        ]
        if not share_quantized_input(weights) or len(biases) not in (0, len(weights)):
            raise Unfusable(f"its {', '.join(names)} differ in quantization or bias")
        self.gemms.append(layers)
        return Linear(len(self.gemms) - 1, weights, biases)

    def _base(self, path: str, layer: Any) -> Any:
        """The frozen layer, under any adapters."""
        base = layer.base_layer if isinstance(layer, LoraLayer) else layer
        if isinstance(base, nn.Linear) and not isinstance(base.weight, FP8Tensor):
            raise Unfusable(f"its {path} is not FP8")
        for module in (layer, base):
            if type(module) not in self._linear_classes:
                raise Unfusable(f"its {path} is a {type(module).__name__}")
        if reason := why_not_packable(layer):
            raise Unfusable(reason)
        for lora in active_adapters(layer):
            if type(lora.dropout) not in (nn.Identity, nn.Dropout):
                raise Unfusable(f"the dropout of its {path} is a {type(lora.dropout).__name__}")
        return base
