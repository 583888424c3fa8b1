"""The frozen FP8 linear layer, and PEFT's LoRA layer fused onto it."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from fp8lora.interop.lora import Lora, active_adapters, why_not_packable
from fp8lora.interop.modules import is_observed
from fp8lora.nn.experts import adopt_wrapper
from fp8lora.ops.backend import autocast, say_once
from fp8lora.parallel.adapters import share_of
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.tensor import FP8Tensor, quantize


class FP8Linear(nn.Linear):
    """An `nn.Linear` whose weight is a frozen `FP8Tensor`."""

    weight: FP8Tensor  # type: ignore[assignment]

    def __init__(self, weight: FP8Tensor, bias: Tensor | None = None) -> None:
        if not isinstance(weight, FP8Tensor):
            raise TypeError(f"weight must be an FP8Tensor, got {type(weight).__name__}")
        nn.Module.__init__(self)  # nn.Linear's own would allocate a weight
        self.out_features, self.in_features = weight.shape
        self.register_parameter("weight", nn.Parameter(weight, requires_grad=False))
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        scaling: str = "row",
        *,
        block_size: Sequence[int] = (128, 128),
        activations: str = "fp8",
        backward: str = "exact",
    ) -> Self:
        """Quantizes `linear`, which is left as it is."""
        weight = quantize(
            linear.weight,
            scaling,
            block_size=block_size,
            activations=activations,
            backward=backward,
        )
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(weight, bias).train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(self.weight, FP8Tensor):
            say_once(
                "an FP8 layer multiplies in full precision, since something computes its weight. "
                "If that is an adapter's target_parameters, use target_modules for linear layers."
            )
            return nn.functional.linear(input, self.weight, self.bias)
        return self.forward_with_adapter(autocast(input))

    def forward_with_adapter(
        self,
        x: Tensor,
        lora_a: Tensor | None = None,
        lora_b: Tensor | None = None,
        lora_input: Tensor | None = None,
    ) -> Tensor:
        w = self.weight
        modes = (w.activations, w.backward, w.activation_bound)
        return torch.ops.fp8lora.linear(
            x, w.qdata, w.scale, w.block_size, self.bias, lora_a, lora_b, *modes, lora_input
        )

    def reset_parameters(self) -> None:
        """A frozen weight has nothing to initialize."""

    def extra_repr(self) -> str:
        w = self.weight
        modes = f"activations={w.activations}, backward={w.backward}"
        return f"{super().extra_repr()}, block_size={w.block_size}, {modes}"


class FP8LoRALinear(lora.Linear):
    """A PEFT LoRA layer whose up-projection is added inside the FP8 GEMM, both ways."""

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        scaling: str = "row",
        *,
        block_size: Sequence[int] = (128, 128),
        r: int = 8,
        lora_alpha: float = 8,
        activations: str = "fp8",
        backward: str = "exact",
        adapter_name: str = "default",
        **lora_options: Any,
    ) -> Self:
        """Quantizes `linear` and adds an adapter. `lora_options` are `LoraConfig`'s fields."""
        base = FP8Linear.from_linear(
            linear, scaling, block_size=block_size, activations=activations, backward=backward
        )
        config = LoraConfig(r=r, lora_alpha=lora_alpha, **lora_options)
        layer = cls(base, adapter_name, config=config, r=r, lora_alpha=lora_alpha)
        return layer.train(linear.training)

    def _can_fuse(self, adapters: list[Lora]) -> bool:
        if type(self.base_layer).forward is not FP8Linear.forward or why_not_packable(self):
            return False
        if len(adapters) > 1 and any(adapter.drops_out for adapter in adapters):
            return False  # each adapter would need its own input
        skipped = [module for adapter in adapters for module in (adapter.down, adapter.up)]
        return not any(is_observed(module) for module in (self.base_layer, *skipped))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapters = active_adapters(self)
        if args or kwargs or not adapters or not self._can_fuse(adapters):
            return super().forward(x, *args, **kwargs)
        x = autocast(x)
        dropped = adapters[0].dropout(x) if adapters[0].drops_out else None
        (packed,) = PackedAdapters([[self]]).pack_differentiably(x.dtype)
        assert packed is not None
        return self.base_layer.forward_with_adapter(x, packed.a, packed.b, dropped)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "Merging into an FP8 weight in place would round most of the adapter away. "
            "Use fp8lora.save_merged(model, path, format='bf16')."
        )


class SplitLoRALinear(lora.Linear):
    """A whole adapter on a rank's part of a layer that is not FP8, such as a small gate."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = self.base_layer(x, *args, **kwargs)
        (packed,) = PackedAdapters([[self]]).pack_differentiably(x.dtype)
        if packed is None:
            return y
        return y + active_adapters(self)[0].dropout(x) @ packed.a.t() @ packed.b.t()


def adopt(module: Any) -> None:
    """Fuses one of PEFT's own LoRA layers onto its FP8 base."""
    if type(module) is lora.Linear and isinstance(module.base_layer, FP8Linear):
        module.__class__ = FP8LoRALinear  # it adds no state
    elif type(module) is lora.Linear and share_of(module):
        module.__class__ = SplitLoRALinear
    adopt_wrapper(module)
