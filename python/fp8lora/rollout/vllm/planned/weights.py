"""The trainer's plans, with their adapters where CUDA graphs can hold them. No weight is copied."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8lora.models import Family, text_family
from fp8lora.nn.decoder import last_gate_of, layer_inputs_of
from fp8lora.ops.attention import causal, fp8_cache
from fp8lora.ops.backend import say_once
from fp8lora.ops.delta.paged import PageLayout
from fp8lora.ops.experts.layer import waits_for_device
from fp8lora.rollout.drafting.drafter import Drafter
from fp8lora.rollout.drafting.pace import OVERSHOOT
from fp8lora.rollout.drafting.shape import Heads
from fp8lora.rollout.drafting.store import drafter_for
from fp8lora.rollout.vllm.adapter import AdapterBuffers
from fp8lora.rollout.vllm.engine.cache import AttentionShape
from fp8lora.rollout.vllm.support import head_of
from fp8lora.runtime.bypass import parts_of
from fp8lora.runtime.feed_forward.mixture import Stacks
from fp8lora.runtime.mixers.delta_net import DeltaNetMixer
from fp8lora.runtime.mixers.indexed_attention import IndexedAttentionMixer
from fp8lora.runtime.model import Angles, Layer, Model
from fp8lora.runtime.parts import Norm


class PlannedWeights:
    """All that our own model class needs, of a transformers model that has no `why_not_planned`.

    `activations`, if given, takes the place of the trainer's mode.
    """

    def __init__(self, model: Any, max_model_len: int, activations: str | None = None) -> None:
        family, decoder = text_family(model), model.get_decoder()
        assert family is not None and family.layer is not None
        plans = [layer.new_plan(activations) for layer in decoder.layers]
        self.head = model.get_output_embeddings().weight.detach()
        self.dtype, self.device = self.head.dtype, self.head.device
        self.adapters = AdapterBuffers(self.dtype)
        self.has_own_sampler = False  # until the engine takes it
        self.drafter: Drafter | None = None
        self.after_head = head_of(model)
        most = max(len(plan.gemms) for plan in plans)
        signals = self.head.new_zeros(len(plans), most, dtype=torch.int32)
        has_kinds = not isinstance(decoder.rotary_emb.rope_type, str)
        kinds = decoder.config.layer_types if has_kinds else [None] * len(plans)
        layers = [
            Layer(plan, list(map(self.adapters.allocate, plan.gemms, own)), kind)
            for plan, own, kind in zip(plans, signals, kinds, strict=True)
        ]
        self.delta_nets = {
            index: plan.mixer
            for index, plan in enumerate(plans)
            if isinstance(plan.mixer, DeltaNetMixer)
        }
        n_grams = (plan.streams.n_grams if plan.streams else None for plan in plans)
        self.n_grams = {index: own for index, own in enumerate(n_grams) if own}
        attending = [layer for index, layer in enumerate(layers) if index not in self.delta_nets]
        mixers: list[Any] = [layer.plan.mixer for layer in attending]
        of_each_kind: dict[Any, Any] = {layer.kind: layer.plan.mixer for layer in attending}
        angles = {
            kind: Angles(
                self._rotary_table(decoder, family, kind, max_model_len + OVERSHOOT),
                partial(mixer.query_scale, dtype=self.dtype),
            )
            for kind, mixer in of_each_kind.items()
        }
        inputs = layer_inputs_of(decoder, family, activations)
        last = family.stock_last_gate(decoder)
        gate = last_gate_of(last, family, activations) if last else None
        assert not isinstance(inputs, str) and not isinstance(gate, str)
        self.model = Model(
            model.get_input_embeddings(),
            getattr(decoder, family.embedding_multiplier or "", 1),
            inputs,
            list(map(self.adapters.allocate, inputs.gemms)) if inputs else [],
            angles,
            layers,
            signals,
            gate.norm if gate else Norm.of(decoder.norm, family.layer.stream_norm.offset),
            self.head,
            gate,
            list(map(self.adapters.allocate, gate.gemms)) if gate else [],
        )
        is_indexed = isinstance(mixers[0], IndexedAttentionMixer)
        self.needs_index = is_indexed and max_model_len > mixers[0].indexer.reach
        self.attentions = self._shapes(mixers)
        if mixers[0].heads.rounds:
            self._ask_for_fp8_pages()

    @property
    def waits_for_device(self) -> bool:
        plans = (layer.plan for layer in self.model.layers)
        ends = (plan.streams.feed_forward if plan.streams else plan.mixer.after for plan in plans)
        rows = [list(end.sublayers) for end in ends]
        stacks = (own for own in parts_of(rows) if isinstance(own, Stacks))
        return any(waits_for_device(own.stored, own.settings, self.dtype) for own in stacks)

    def page_layouts(self, drafts: int = 0) -> dict[int, PageLayout]:
        """By the index of their layers. With n-grams, each ends in a ring for those: vLLM copies
        the same number of tensors in all."""
        rings = [own.ring_shape for own in self.n_grams.values()][:1]
        layouts = {index: net.page_layout(drafts) for index, net in self.delta_nets.items()}
        return {
            index: PageLayout((*shapes, *rings), dtypes + (self.dtype,) * len(rings))
            for index, (shapes, dtypes) in layouts.items()
        }

    def add_drafter(self, model: Any) -> None:
        """Its pages come last. They are like a layer's, so that vLLM can group them together."""
        owners = (shape for shape in self.attentions if shape.keys_from is None)
        shape = max(owners, key=lambda own: own.window or math.inf)
        heads = Heads(shape.heads, shape.kv_heads, shape.head_dim, shape.window)
        self.drafter = drafter_for(model, self.model, heads, self.after_head)
        self.attentions.append(shape)

    def _ask_for_fp8_pages(self) -> None:
        """Only our attention reads them, and no CUDA graph can hold its reference."""
        shapes = self.attentions
        if self.head.is_cuda and not all(causal.has_kernel(self.head, s.head_dim) for s in shapes):
            say_once("kv_cache='fp8' saves no memory without Hopper, bf16 and heads of up to 512.")
        else:
            self.attentions = [
                shape._replace(cell_bytes=fp8_cache.cell_bytes(shape.head_dim)) for shape in shapes
            ]

    def _rotary_table(self, decoder: Any, family: Family, kind: str | None, length: int) -> Tensor:
        positions = torch.arange(length, device=self.device)[None]
        if family.position_axes > 1:
            positions = positions.expand(family.position_axes, -1, -1)
        tables = decoder.rotary_emb(self.head, positions, *([kind] if kind else []))
        return torch.cat(tables).to(self.dtype)

    def _shapes(self, mixers: list[Any]) -> list[AttentionShape]:
        shapes: list[AttentionShape] = []
        lenders: dict[str, int] = {}
        for index, mixer in enumerate(mixers):
            source = lenders[mixer.module.layer_type] if mixer.borrows_keys else None
            if mixer.lends_keys:
                lenders[mixer.module.layer_type] = index
            dim = mixer.head_dim
            dim = causal.padded_dim(dim) if causal.has_kernel(self.head, dim) else dim
            kv_heads = mixer.kv_heads if source is None else shapes[source].kv_heads
            # The indexer has one more head. vLLM wants as many queries for it as for the others.
            group, kv_heads = mixer.q_heads // kv_heads, kv_heads + self.needs_index
            sizes = group * kv_heads, kv_heads, dim
            shapes.append(AttentionShape(*sizes, mixer.module.scaling, mixer.window, source))
        return shapes
