"""A decoder layer's plan: its sublayers, over the tensors that its modules hold."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fp8lora.runtime.context import Context, Options
from fp8lora.runtime.feed_forward.layer_inputs import LayerInputUpdate
from fp8lora.runtime.run import Stretch
from fp8lora.runtime.streams import GatedStreams
from fp8lora.runtime.sublayer import Stream, total


class Mixer(Protocol):
    """It runs the sublayers that follow it too, so that a whole layer can be one `Run`."""

    module: Any  # the stock one
    after: Stretch  # from the mixed tokens to the end of the feed-forward
    shortfall: str | None  # what part of it is slower than it could be, and why

    def why_not(self, x: Tensor, options: Options) -> str | None:
        """Why it cannot take this call of transformers', if it cannot."""

    def forward(self, stream: Stream, context: Context) -> Stream: ...


@dataclass(frozen=True)
class Plan:
    mixer: Mixer
    input_update: LayerInputUpdate | None
    scale: Tensor | None  # of the layer's result
    gemms: list[list[Any]]  # the modules behind each place on a tape
    like: Tensor  # as wide as its input, with the dtype and the device of its norms
    streams: GatedStreams | None = None  # if so they run the mixer, which ends at its own update

    def why_not(self, x: Tensor) -> str | None:
        """Why `x [batch, length, hidden]` cannot run on it. The stages check nothing more."""
        if x.shape[2:] != self.like.shape:
            return "its input has an unusual shape"
        return why_not_like(x, self.like)

    def forward(self, stream: Stream, context: Context) -> Stream:
        """`[tokens, hidden]` in and out, for the trainer and for the sampler."""
        if self.streams is not None:
            return context.checkpointed(self.streams.forward, total(stream))
        if self.input_update is None:
            stream = self.mixer.forward(stream, context)
        else:
            stream = context.checkpointed(self._with_input, stream, context.layer_input)
        return stream if self.scale is None else total(stream) * self.scale.to(self.like.dtype)

    def _with_input(self, context: Context, stream: Stream, layer_input: Tensor) -> Tensor:
        assert self.input_update is not None
        stream = total(self.mixer.forward(stream, context))
        return self.input_update.forward(stream, layer_input, context)


def why_not_like(x: Tensor, like: Tensor) -> str | None:
    """Why the stages cannot take `x` beside weights like `like`."""
    if type(x) is not Tensor:
        return f"its input is a {type(x).__name__}"
    if x.numel() == 0:
        return "its input has an unusual shape"
    if x.device != like.device:
        return f"its input is on {x.device}, and its weights are on {like.device}"
    device = x.device.type
    chosen = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    for found in (x.dtype, chosen):
        if found != like.dtype:
            return f"it is asked to compute in {found}, and its norms are {like.dtype}"
    return None
