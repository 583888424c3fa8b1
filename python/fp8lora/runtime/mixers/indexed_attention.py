"""Attention over the blocks of keys that an indexer picks, in a layer with gated streams."""

import torch
from torch import Tensor

from fp8lora.interop import indexed_attention
from fp8lora.interop.attention import PADDING, SEGMENTS, segments_of
from fp8lora.ops.attention.segments import Segments
from fp8lora.runtime.context import Context, TrainerContext
from fp8lora.runtime.mixers.attention import AttentionMixer
from fp8lora.runtime.sublayer import Stream


class IndexedAttentionMixer(AttentionMixer):
    """With a cache or a padding mask the module runs itself. It returns its update alone."""

    def forward(self, stream: Tensor, context: Context) -> Stream:
        assert isinstance(context, TrainerContext)
        module, options = self.module, context.options
        if (segments := self._segments(stream, context)) is None:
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

    def _segments(self, stream: Tensor, context: TrainerContext) -> Segments | None:
        options, padding = context.options, context.options.pop(PADDING, None)
        if SEGMENTS in options:
            return options[SEGMENTS]
        if options.get("cu_seq_lens_q") is not None:
            return None
        # Older transformers spells out even a causal mask, which is a window as long as the row.
        is_spelled_out = getattr(options.get("attention_mask"), "ndim", 0) == 4
        length = len(stream) // context.batch
        seen = {"sliding_window": length} if is_spelled_out else {"attention_mask": padding}
        return segments_of(self.module, stream, context.batch, options | seen)
