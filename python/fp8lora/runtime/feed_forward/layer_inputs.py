"""Gemma 4's inputs for each layer: a small vector a token, which gates one more update.

Only their linear layers and norms are sublayers. Autograd takes the arithmetic between those.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fp8lora.models import family as declared
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.runtime.bypass import Bypass
from fp8lora.runtime.context import Context
from fp8lora.runtime.parts import AnyLinear
from fp8lora.runtime.sublayer import Tape


class LayerInputs:
    """The decoder's part: from a token's two embeddings to `[tokens, layers, width]`."""

    def __init__(self, bypass: Bypass, part: declared.LayerInputs, decoder: Any) -> None:
        self.projection = bypass.stretch(LinearAlone(bypass.any_linear(part.model_projection)))
        self.norm, self.gemms = bypass.norm(part.model_norm), bypass.gemms
        self.table, self._scales = getattr(decoder, part.table), part.scales(decoder)

    def look_up(self, token_ids: Tensor) -> Tensor:
        return self.table(token_ids).unflatten(1, (-1, len(self.norm.weight)))

    def forward(self, embedded: Tensor, looked_up: Tensor, context: Context) -> Tensor:
        (projected,) = context.run(self.projection, embedded)
        of_projected, of_sum = self._scales
        normed = self.norm((projected * of_projected).reshape(-1, looked_up.shape[2]))
        return (normed.view_as(looked_up) + looked_up) * of_sum


class LayerInputUpdate:
    """A layer's part, which follows its feed-forward."""

    def __init__(self, bypass: Bypass, part: declared.LayerInputs) -> None:
        self.gate = bypass.stretch(LinearAlone(bypass.any_linear(part.gate)))
        self.projection = bypass.stretch(LinearAlone(bypass.any_linear(part.projection)))
        self.norm, self._activation = bypass.norm(part.norm), bypass.module(part.activation)

    def forward(self, stream: Tensor, layer_input: Tensor, context: Context) -> Tensor:
        (gates,) = context.run(self.gate, stream)
        (update,) = context.run(self.projection, self._activation(gates) * layer_input)
        return stream + self.norm(update)


class _Saved(NamedTuple):
    x: Tensor


@dataclass(frozen=True)
class LinearAlone:
    """From `(x,)` to `(y,)`. We leave these layers as they are, but others publish them in FP8."""

    linear: AnyLinear
    gradient_quantization = Quantization()

    def forward(self, inputs: tuple[Tensor], tape: Tape) -> tuple[Tensor]:
        x = inputs[0].contiguous()
        y = self.linear.forward(self.linear.input_quantization.apply(x), tape)
        tape.save(_Saved(x))
        return (y,)

    def backward(
        self, gradient: tuple[Tensor], tape: Tape, quantization: Quantization
    ) -> tuple[Tensor | None]:
        dy = self.linear.gradient_quantization.apply(gradient[0].contiguous())
        (x,) = tape.take(_Saved)
        if tape.needs_input_gradient:
            return (self.linear.backward(dy, x, tape),)
        self.linear.adapter_backward(dy, x, tape)
        return (None,)
