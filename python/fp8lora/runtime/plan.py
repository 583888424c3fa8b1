"""A decoder layer's plan: its sublayers, over the tensors that its modules hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lora.interop import delta_net, delta_rule
from fp8lora.interop.attention import SEGMENTS, attend, has_cache, rows_of, segments_of
from fp8lora.interop.checkpointing import Checkpoint
from fp8lora.ops.attention.causal import Attention
from fp8lora.ops.backend import cast
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.runtime.mixers.attention import AttentionInput, SegmentAttention
from fp8lora.runtime.mixers.delta_net import DeltaNetInput
from fp8lora.runtime.run import Run
from fp8lora.runtime.sublayer import Sublayer

Options = dict[str, Any]  # the stock layer's keywords


class Stretch(NamedTuple):
    """Sublayers that follow one another, and their adapters."""

    sublayers: tuple[Sublayer, ...]
    adapters: PackedAdapters

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        return Run(*self)(*inputs)


@dataclass(frozen=True)
class Plan:
    """Two stretches, before and after the part of the mixer that runs under autograd."""

    mixer: Any  # the stock module
    before: Stretch
    after: Stretch
    like: Tensor  # `[hidden]`, with the dtype and the device of its norms

    def why_not(self, x: Tensor, options: Options) -> str | None:
        """Why this call cannot run on the plan, if it cannot. The stages check nothing more."""
        if type(x) is not Tensor:
            return f"its input is a {type(x).__name__}"
        if x.shape[2:] != self.like.shape or x.numel() == 0:
            return "its input has an unusual shape"
        if x.device != self.like.device:
            return f"its input is on {x.device}, and its weights are on {self.like.device}"
        device = x.device.type
        chosen = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        for found in (x.dtype, chosen):
            if found != self.like.dtype:
                return f"it is asked to compute in {found}, and its norms are {self.like.dtype}"
        return None

    def forward(self, x: Tensor, options: Options, checkpoint: Checkpoint | None = None) -> Tensor:
        """`[batch, length, hidden]` in and out."""
        return (checkpoint or call)(partial(self._around_stock_mixer, options), x)

    def _around_stock_mixer(self, options: Options, x: Tensor) -> Tensor:
        normed, stream = self.before(x.flatten(0, 1))
        update = self._call_mixer(normed.view_as(x), dict(options))
        return self.after(update.flatten(0, 1), stream)[0].view_as(x)

    def _call_mixer(self, x: Tensor, options: Options) -> Tensor:
        return self.mixer(hidden_states=x, **options)[0]


@dataclass(frozen=True)
class AttentionPlan(Plan):
    """On our attention, both stretches and that attention are a single run."""

    entry: AttentionInput
    window: Callable[[Any], int | None] | None
    query_scale: Callable[[Any, Tensor], Tensor] | None
    gemms: list[list[Any]]  # the modules behind each `Linear`
    adapters: PackedAdapters

    def why_not(self, x: Tensor, options: Options) -> str | None:
        if reason := super().why_not(x, options):
            return reason
        cos, sin = options["position_embeddings"]
        if cos.requires_grad:
            return "its rotary embedding is being trained"
        fits = cos.shape == sin.shape and cos.shape[:-1] in ((1, x.shape[1]), x.shape[:2])
        if not fits or cos.shape[2] > self.entry.head_dim or cos.shape[2] % 2:
            return "its rotary tables have an unusual shape"
        if self.query_scale and getattr(options.get("position_ids"), "shape", ()) != cos.shape[:2]:
            return "it is not given the position_ids of its rotary tables"
        return None

    def scale_of_queries(self, positions: Any) -> Tensor | None:
        return (
            self.query_scale(self.mixer, positions).to(self.like.dtype)
            if self.query_scale
            else None
        )

    def forward(self, x: Tensor, options: Options, checkpoint: Checkpoint | None = None) -> Tensor:
        module = self.mixer
        if self.window:
            options["sliding_window"] = self.window(module)
        tables = (cast(table, x.dtype) for table in options.pop("position_embeddings"))
        inputs = x.flatten(0, 1), *tables, self.scale_of_queries(options.get("position_ids"))
        segments = segments_of(module, x, options)
        if segments is None:
            rows = (checkpoint or call)(partial(self._around_stock_attention, options), *inputs)
            return rows.view_as(x)
        attention = Attention(segments, module.scaling, options.get("sliding_window"))
        middle = SegmentAttention(attention, x.shape[0], self.entry.head_dim)
        sublayers: list[Sublayer] = [self.entry, middle, *self.after.sublayers]
        (rows,) = Run(sublayers, self.adapters, recomputes=checkpoint is not None)(*inputs)
        return rows.view_as(x)

    def _around_stock_attention(self, options: Options, *inputs: Any) -> Tensor:
        q, k, v, stream, *gates = self.before(*inputs)
        attended = attend(self.mixer, q, k, v, dict(options)).reshape(len(stream), -1)
        return self.after(attended, stream, *gates)[0]


@dataclass(frozen=True)
class DeltaNetPlan(Plan):
    """With a cache or a padding mask the net runs itself. Otherwise only its delta rule does."""

    entry: DeltaNetInput
    entry_adapters: PackedAdapters
    after_rule: Stretch
    shortfall: str | None  # what else runs itself, and why

    def forward(self, x: Tensor, options: Options, checkpoint: Checkpoint | None = None) -> Tensor:
        segments = options.get(SEGMENTS)
        # transformers marks packed sequences with these two, for kernels that can keep them apart.
        stock_only = ("attention_mask", "cu_seq_lens_q", "seq_idx")
        if not segments and (
            has_cache(options) or any(options.get(n) is not None for n in stock_only)
        ):
            return super().forward(x, options, checkpoint)
        entry = replace(self.entry, segments=segments or rows_of(x))
        around_rule = partial(self._around_rule, entry, checkpoint is not None)
        return (checkpoint or call)(around_rule, x.flatten(0, 1)).view_as(x)

    def _around_rule(self, entry: DeltaNetInput, recomputes: bool, stream: Tensor) -> Tensor:
        *qkv, small, stream, gates = Run([entry], self.entry_adapters)(stream)
        logits = small if entry.small_gates else delta_rule.logits_of(self.mixer, small)
        # What a replay saves is held for one layer's backward alone.
        mixed = delta_rule.mix(self.mixer, qkv, logits, entry.segments, saves_states=recomputes)
        return self.after_rule(mixed, stream, gates)[0]

    def _call_mixer(self, x: Tensor, options: Options) -> Tensor:
        return delta_net.call(self.mixer, x, options)
