"""A decoder layer's plan: its sublayers, over the tensors that its modules hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor

from ..interop.attention import attend, segments_of
from ..interop.checkpointing import Checkpoint
from ..ops.attention import Attention
from .adapters import PackedAdapters
from .attention import AttentionInput, SegmentAttention
from .run import Run
from .sublayer import Sublayer


@dataclass(frozen=True)
class Plan:
    before_attention: AttentionInput
    attention: Any  # the stock module
    window: Callable[[Any], int | None] | None
    after_attention: tuple[Sublayer, ...]
    gemms: list[list[Any]]  # the modules behind each `Linear`
    adapters: PackedAdapters
    adapters_before: PackedAdapters
    adapters_after: PackedAdapters
    dtype: torch.dtype  # of its norms and biases

    def why_not(self, x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
        """Why this call cannot run on the plan, if it cannot. The stages check nothing more."""
        if type(x) is not Tensor:
            return f"its input is a {type(x).__name__}"
        if cos.requires_grad:
            return "its rotary embedding is being trained"
        norm, head_dim = self.before_attention.norm.weight, self.attention.head_dim
        tables = (1, *x.shape[1:2], head_dim), (*x.shape[:2], head_dim)
        fits = x.shape[2:] == norm.shape and cos.shape == sin.shape and cos.shape in tables
        if not fits or x.numel() == 0:
            return "its input or its rotary tables have an unusual shape"
        if x.device != norm.device:
            return f"its input is on {x.device}, and its weights are on {norm.device}"
        device = x.device.type
        cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        for found in (x.dtype, cos.dtype, cast):
            if found != self.dtype:
                return f"it is asked to compute in {found}, and its norms are {self.dtype}"
        return None

    def forward(
        self, x: Tensor, options: dict[str, Any], checkpoint: Checkpoint | None = None
    ) -> Tensor:
        """`[batch, length, hidden]` in and out. `options` are the stock layer's keywords."""
        module = self.attention
        if self.window:
            options["sliding_window"] = self.window(module)
        inputs = x.flatten(0, 1), *options.pop("position_embeddings")
        segments = segments_of(module, x, options)
        if segments is None:
            rows = (checkpoint or call)(partial(self._around_stock_attention, options), *inputs)
            return rows.view_as(x)
        attention = Attention(segments, module.scaling, options.get("sliding_window"))
        middle = SegmentAttention(attention, x.shape[0])
        sublayers: list[Sublayer] = [self.before_attention, middle, *self.after_attention]
        (rows,) = Run(sublayers, self.adapters, recomputes=checkpoint is not None)(*inputs)
        return rows.view_as(x)

    def _around_stock_attention(self, options: dict[str, Any], *inputs: Tensor) -> Tensor:
        q, k, v, stream = Run([self.before_attention], self.adapters_before)(*inputs)
        attended = attend(self.attention, q, k, v, dict(options)).reshape(len(stream), -1)
        return Run(self.after_attention, self.adapters_after)(attended, stream)[0]
