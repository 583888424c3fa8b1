"""A decoder layer's plan: its sublayers, over the tensors that its modules hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.attention import attend
from .adapters import PackedAdapters
from .attention import AttentionInput
from .sublayer import Sublayer, run


@dataclass(frozen=True)
class Plan:
    before_attention: AttentionInput
    attention: nn.Module
    window: Callable[[Any], int | None] | None
    after_attention: tuple[Sublayer, ...]
    adapters: PackedAdapters
    dtype: torch.dtype  # of its norms and biases

    def why_not(self, x: Tensor, cos: Tensor) -> str | None:
        """Why this call cannot run on the plan, if it cannot."""
        if type(x) is not Tensor:
            return f"its input is a {type(x).__name__}"
        if cos.requires_grad:
            return "its rotary embedding is being trained"
        device = x.device.type
        cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        for found in (x.dtype, cos.dtype, cast):
            if found != self.dtype:
                return f"it is asked to compute in {found}, and its norms are {self.dtype}"
        return None

    def forward(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        """`[batch, length, hidden]` in and out. `options` are the stock layer's keywords."""
        adapters = self.adapters.pack(self.dtype)
        cos, sin = options.pop("position_embeddings")
        q, k, v, stream = run([self.before_attention], (x, cos, sin), adapters)
        if self.window:
            options["sliding_window"] = self.window(self.attention)
        attended = attend(self.attention, q, k, v, options).flatten(2).flatten(0, 1)
        (y,) = run(self.after_attention, (attended, stream.flatten(0, 1)), adapters)
        return y.view_as(x)
