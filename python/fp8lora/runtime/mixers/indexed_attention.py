"""Attention over the blocks of keys that an indexer picks, in a layer with gated streams."""

import torch
from torch import Tensor

from fp8lora.interop import indexed_attention
from fp8lora.interop.attention import PADDING, SEGMENTS, segments_of
from fp8lora.runtime.context import Context, TrainerContext
from fp8lora.runtime.mixers.attention import AttentionMixer
from fp8lora.runtime.sublayer import Stream


class IndexedAttentionMixer(AttentionMixer):
    """With a cache or a padding mask the module runs itself. It returns its update alone."""

    def forward(self, stream: Tensor, context: Context) -> Stream:
        assert isinstance(context, TrainerContext)
        module, options = self.module, context.options
        padding = {"attention_mask": options.pop(PADDING, None)}
        segments = options.get(SEGMENTS)
        if segments is None and options.get("cu_seq_lens_q") is None:
            segments = segments_of(module, stream, context.batch, options | padding)
        if segments is None:
            return module(stream.unflatten(0, (context.batch, -1)), **options)[0].flatten(0, 1)
        if indexed_attention.sees_all(module, segments):
            options[SEGMENTS] = segments
            return super().forward(stream, context)
        cos, sin = options["position_embeddings"]
        tables = torch.cat([cos, sin], dim=2).expand(context.batch, -1, -1).flatten(0, 1)
        inputs = stream, *self._tables(options, stream.dtype)
        q, k, v, stream, gates = context.run(self.before, *inputs)
        heads = q.flatten(0, 1), torch.cat([k, v], dim=2).flatten(0, 1)
        attended = indexed_attention.over_chosen_blocks(module, stream, *heads, tables, segments)
        return context.run(self.after, attended.flatten(1), stream, gates)
