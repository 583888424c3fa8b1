"""Attention over the blocks of keys that an indexer picks, in a layer with gated streams."""

from typing import Any

import torch
from torch import Tensor

from fp8lora.interop import indexed_attention
from fp8lora.interop.attention import PADDING, SEGMENTS, segments_of
from fp8lora.models import family as declared
from fp8lora.ops.attention.indexed_pages import IndexedPages
from fp8lora.ops.attention.segments import Segments
from fp8lora.runtime.bypass import Bypass
from fp8lora.runtime.context import Context, SamplerContext, TrainerContext
from fp8lora.runtime.feed_forward.layer_inputs import LinearAlone
from fp8lora.runtime.mixers.attention import AttentionMixer, Pages
from fp8lora.runtime.sublayer import Stream


class IndexedAttentionMixer(AttentionMixer):
    """With a cache or a padding mask the module runs itself. It returns its update alone."""

    def __init__(self, bypass: Bypass, part: declared.Attention, *rest: Any) -> None:
        super().__init__(bypass, part, *rest)
        path = f"{part.attribute}.indexer"
        bypass.stock(path, "QSAIndexer")
        for name in ("q_layernorm", "k_layernorm"):
            bypass.norm(declared.Norm(name), f"{path}.")
        self._index = bypass.stretch(LinearAlone(bypass.any_linear(f"{path}.index_qk_proj")))
        self.indexer = indexed_attention.indexer_of(self.module)

    def forward(self, stream: Tensor, context: Context) -> Stream:
        if isinstance(context, SamplerContext):
            return self._over_pages(stream, context)
        module, options = self.module, context.options
        if (segments := self._segments(stream, context)) is None:
            return module(stream.unflatten(0, (context.batch, -1)), **options)[0].flatten(0, 1)
        if indexed_attention.sees_all(module, segments):
            options[SEGMENTS] = segments
            return super().forward(stream, context)
        tables = torch.stack(options["position_embeddings"], dim=2)
        tables = tables.expand(context.batch, -1, -1, -1).flatten(0, 1)
        with torch.no_grad():
            (projected,) = context.run(self._index, stream)
        inputs = stream, *self._tables(options, stream.dtype)
        q, k, v, stream, gates = context.run(self.before, *inputs)
        heads = q.flatten(0, 1), torch.cat([k, v], dim=2).flatten(0, 1)
        attended = indexed_attention.over_chosen_blocks(module, projected, *heads, tables, segments)
        return context.run(self.after, attended.flatten(1), stream, gates)

    def _over_pages(self, stream: Tensor, context: SamplerContext) -> Stream:
        """The pages have a head for the indexer only if a sequence can outgrow its reach."""
        past, angles = context.past, context.angles
        if not isinstance(past, Pages) or past.cache.keys.shape[2] == self.kv_heads:
            return super().forward(stream, context)
        (projected,) = context.run(self._index, stream)
        heads = projected.unflatten(1, (-1, len(self.indexer.q_weight)))
        q, k, v, stream, gates = context.run(self.before, stream, *context.tables)
        pages = IndexedPages(self.indexer, past.cache, past.slots[: len(stream)], angles)
        pages.store(k[0], v[0], heads[:, -1:])
        attended = pages.attend(q[0], heads[:, :-1], self.module.scaling)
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
