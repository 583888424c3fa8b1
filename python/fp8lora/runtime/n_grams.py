"""Qwen4's n-gram embeddings: a row of a table for each hash of a token with those before it. The
streams gate them, and a dilated convolution adds those of earlier tokens.

Only the linear layers and norms are sublayers. Autograd takes the arithmetic between those, in
which no sum is left to torch's order.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from operator import xor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8lora.interop import n_grams
from fp8lora.models import family as declared
from fp8lora.ops.attention.paged import owners, store_rows
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta.paged import Pages
from fp8lora.ops.ordered import take_rows
from fp8lora.runtime.bypass import Bypass, Unfusable
from fp8lora.runtime.context import Context, SamplerContext, TrainerContext
from fp8lora.runtime.feed_forward.layer_inputs import LinearAlone
from fp8lora.runtime.mixers.delta_net import recurrent_segments
from fp8lora.runtime.parts import Norm


class Past(NamedTuple):
    """What a sampler gives a layer with n-grams, which is always a delta net."""

    pages: Pages  # the net's
    rings: Tensor  # [pages, *ring_shape]: the convolution's last inputs, by position
    looked_up: Tensor  # its first rows are what `look_up` makes of the step's tokens


class NGrams:
    """With a cache or a padding mask the stock module runs itself."""

    def __init__(self, bypass: Bypass, part: declared.NGrams) -> None:
        self._module, prefix = bypass.stock(part.attribute, part.class_name), f"{part.attribute}."
        self.table = bypass.stock(f"{prefix}ple_embedding", "NGramEmbedding")
        self._key, self._value = (
            bypass.stretch(LinearAlone(bypass.any_linear(f"{prefix}{name}_proj")))
            for name in ("key", "value")
        )
        self.width: int = self._module.key_proj.in_features  # of what is looked up
        self._norms = [
            bypass.norm(declared.Norm(f"norm_{name}", offset=1.0), prefix)
            for name in ("key", "query", "conv")
        ]
        convolution = bypass.module(f"{prefix}conv1d")
        if type(convolution) is not nn.Conv1d or convolution.bias is not None:
            raise Unfusable(f"its {prefix}conv1d is not a plain convolution")
        self.taps = bypass.keep_frozen(f"{prefix}conv1d", convolution.weight)
        reach = self._module.short_conv_state_len
        self._distances = range(reach, -1, -convolution.dilation[0])  # of each tap
        self.ring_shape = max(reach, 1), len(self.taps)

    def look_up(self, history: Tensor) -> Tensor:
        """`history [tokens, n]` has each token, and then those before it, or -1 for none. The
        table may be in host memory, so this waits for the device."""
        table, end = self.table, self.table.eos_token_id
        is_cut = (history < 0) | (history == end)  # No n-gram reaches across an end.
        is_cut[:, 0] = False
        terms = history.long().masked_fill(is_cut.cumsum(1) > 0, end) * table.layer_multipliers
        hashes = torch.stack([*accumulate(terms.unbind(1), xor)][1:], dim=1)
        hashes = hashes.repeat_interleave(table.heads_per_ngram, dim=1)
        rows = hashes % table.ngram_heads_vocab_sizes + table.ngram_heads_offsets
        found = table.ngram_embedding(rows.to(table.ngram_embedding.weight.device))
        return found.flatten(1).to(history.device, self.taps.dtype)

    def over_pages(self, streams: Tensor, context: SamplerContext) -> Tensor:
        """The update to `streams [tokens, streams * hidden]`."""
        gated, normed = self._gated(streams, context.past.looked_up[: len(streams)], context)
        return gated + self._convolved(_through_rings(normed, self._distances, context.past))

    def over_segments(self, streams: Tensor, token_ids: Tensor, context: TrainerContext) -> Tensor:
        if (segments := recurrent_segments(streams, context)) is None:
            rows = streams.unflatten(0, (context.batch, -1))
            return n_grams.call(self._module, rows, token_ids, context.options).flatten(0, 1)
        ids, back = token_ids.reshape(-1, 1), range(self.table.ngram_size)
        history = torch.cat([*_in_segments(ids, back, segments, self.table, fill=-1)], dim=1)
        gated, normed = self._gated(streams, self.look_up(history), context)
        return gated + self._convolved(
            _in_segments(normed, self._distances, segments, self._module)
        )

    def _gated(self, streams: Tensor, looked_up: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Each stream's share of the value, and its norm."""
        (keys,), (value,) = context.run(self._key, looked_up), context.run(self._value, looked_up)
        (of_keys, of_queries, of_result), hidden = self._norms, value.shape[1]
        products = _apart(of_keys, keys, hidden) * _apart(of_queries, streams, hidden)
        scores = _sum_in_pairs(products.float()) * hidden**-0.5
        gates = (scores.abs().clamp_min(1e-6).sqrt() * scores.sign()).sigmoid()
        gated = (gates.to(value.dtype) * value[:, None]).flatten(1)
        return gated, _apart(of_result, gated, hidden).flatten(1)

    def _convolved(self, inputs: Iterable[Tensor]) -> Tensor:
        terms = (x * tap for x, tap in zip(inputs, self.taps[:, 0].float().T, strict=True))
        return F.silu(sum(terms, next(terms)).to(self.taps.dtype))


def _apart(norm: Norm, x: Tensor, hidden: int) -> Tensor:
    """The norm of each stream, `[tokens, streams, hidden]`."""
    streams = zip(norm.weight.split(hidden), x.split(hidden, dim=1), strict=True)
    return torch.stack([norm._replace(weight=weight)(own) for weight, own in streams], dim=1)


def _sum_in_pairs(x: Tensor) -> Tensor:
    """Over the last dimension, which stays. Two terms add up alike in either order."""
    while (width := x.shape[-1]) > 1:
        x = (F.pad(x, (0, 1)) if width % 2 else x).unflatten(-1, (2, -1)).sum(-2)
    return x


def _in_segments(
    x: Tensor, distances: Sequence[int], segments: Segments, layer: Hashable, fill: int = 0
) -> Iterator[Tensor]:
    """For each distance, the rows of `x` that are so many tokens back in their sequences."""
    reach = max(distances)
    rows = segments.with_earlier(layer, x, max(reach, 1))
    lead = len(rows) - len(x)
    sources = (segments.behind(lead) if lead else segments).taps(reach + 1).sources[lead:]
    rows = F.pad(rows, (0, 0, 1, 0), value=fill)
    return (take_rows(rows, sources[:, reach - back] + 1) for back in distances)


def _through_rings(x: Tensor, distances: Sequence[int], past: Past) -> list[Tensor]:
    """The same in a sampler's step, which leaves its last rows in the rings."""
    rings, table = past.rings, past.pages.step.table
    sequences, offsets = owners(table[:, 0], len(x))
    _, rows, firsts, pages = table[sequences, :4].long().unbind(1)
    positions, size = firsts + offsets, rings.shape[1]
    found = []
    for back in distances:
        kept = rings[pages, (positions - back) % size].where((positions >= back)[:, None], 0)
        found.append(x.roll(back, 0).where((offsets >= back)[:, None], kept))
    is_last = (offsets < rows) & (offsets >= rows - size)
    slots = (pages * size + positions % size).where(is_last, -1)
    store_rows(rings[:, :, None], x[None, :, None], slots)
    return found
