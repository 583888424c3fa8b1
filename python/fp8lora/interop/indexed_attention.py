"""Qwen4's attention on a packed row. Its indexer passes no gradient back."""

import sys
from typing import Any

import torch
from torch import Tensor

from fp8lora.interop.attention import SEGMENTS
from fp8lora.ops.attention.causal import attention
from fp8lora.ops.attention.indexed import Indexer, sequence_attention
from fp8lora.ops.attention.segments import Segments


def forward(
    module: Any, /, hidden_states: Tensor, position_embeddings: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """`[1, row, hidden]` in and out."""
    segments, x, dim = kwargs[SEGMENTS], hidden_states[0], module.head_dim
    tables = torch.stack(position_embeddings, dim=2)[0]
    q, gates = module.q_proj(x).unflatten(1, (-1, 2, dim)).unbind(2)
    k, v = (layer(x).unflatten(1, (-1, dim)) for layer in (module.k_proj, module.v_proj))
    q, k = _turned(module, module.q_norm(q), tables), _turned(module, module.k_norm(k), tables)
    if sees_all(module, segments):
        attended = attention(q, k, v, segments, module.scaling)
    else:
        with torch.no_grad():
            projected = module.indexer.index_qk_proj(x)
        kv = torch.cat([k, v], dim=1)
        attended = over_chosen_blocks(module, projected, q, kv, tables, segments)
    return module.o_proj((attended * gates.sigmoid()).flatten(1))[None], None


def indexer_of(module: Any) -> Indexer:
    own, block = module.indexer, module.indexer.compress_ratio
    weights = own.q_layernorm.weight.detach(), own.k_layernorm.weight.detach()
    return Indexer(*weights, own.q_layernorm.eps, block, own.token_budget // block)


def sees_all(module: Any, segments: Segments) -> bool:
    """Whether the indexer would pick every block. With a prefix, a later pass may be longer."""
    return segments.most_keys <= indexer_of(module).reach and not (segments.makes or segments.after)


def over_chosen_blocks(
    module: Any, projected: Tensor, q: Tensor, kv: Tensor, tables: Tensor, segments: Segments
) -> Tensor:
    """`projected` is the indexer's queries and raw key, and `tables [tokens, 2, turned]`."""
    indexer = indexer_of(module)
    heads, block = projected.unflatten(1, (-1, len(indexer.q_weight))), indexer.block
    index_queries = indexer.queries(heads[:, :-1], tables)
    kv, raw, tables = (
        segments.with_earlier((module, part), rows)
        for part, rows in enumerate([kv, heads[:, -1], tables])
    )
    counts = [count // block for count in segments.key_counts]
    whole = [tokens[: n * block] for tokens, n in zip(segments.sequences, counts, strict=True)]
    blocks = torch.cat(whole).view(-1, block)
    with torch.no_grad():  # A prefix's rows ask for a gradient.
        keys = indexer.keys(raw[blocks], tables[blocks[:, 0]]) if len(blocks) else raw[:0].detach()
    queries = (rows.split(segments.query_counts) for rows in (q, index_queries))
    pieces = []
    for tokens, own, *index in zip(segments.sequences, *queries, keys.split(counts), strict=True):
        k, v = kv.index_select(0, tokens).chunk(2, dim=1)
        pieces.append(sequence_attention(own, k, v, indexer, index, module.scaling))
    return torch.cat(pieces)


def _turned(module: Any, heads: Tensor, tables: Tensor) -> Tensor:
    cos, sin = tables.unbind(1)
    return sys.modules[type(module).__module__].apply_rotary_pos_emb(heads, cos=cos, sin=sin)
