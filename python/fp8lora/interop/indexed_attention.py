"""Qwen4's attention on a packed row. Its indexer passes no gradient back."""

import sys
from typing import Any

import torch
from torch import Tensor

from fp8lora.interop.attention import SEGMENTS
from fp8lora.ops.attention.causal import attention
from fp8lora.ops.attention.indexed import Index, sequence_attention
from fp8lora.ops.attention.segments import Segments


def forward(
    module: Any, /, hidden_states: Tensor, position_embeddings: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """`[1, row, hidden]` in and out."""
    segments, x, dim = kwargs[SEGMENTS], hidden_states[0], module.head_dim
    tables = torch.cat(position_embeddings, dim=2)[0]
    q, gates = module.q_proj(x).unflatten(1, (-1, 2, dim)).unbind(2)
    k, v = (layer(x).unflatten(1, (-1, dim)) for layer in (module.k_proj, module.v_proj))
    q, k = _turned(module, module.q_norm(q), tables), _turned(module, module.k_norm(k), tables)
    if sees_all(module, segments):
        attended = attention(q, k, v, segments, module.scaling)
    else:
        attended = over_chosen_blocks(module, x, q, torch.cat([k, v], dim=1), tables, segments)
    return module.o_proj((attended * gates.sigmoid()).flatten(1))[None], None


def sees_all(module: Any, segments: Segments) -> bool:
    """Whether the indexer would pick every block. With a prefix, a later pass may be longer."""
    limit = module.indexer.token_budget + module.indexer.compress_ratio
    return segments.most_keys < limit and not (segments.makes or segments.after)


def over_chosen_blocks(
    module: Any, x: Tensor, q: Tensor, kv: Tensor, tables: Tensor, segments: Segments
) -> Tensor:
    indexer, block = module.indexer, module.indexer.compress_ratio
    with torch.no_grad():
        heads = indexer.index_qk_proj(x).unflatten(1, (-1, indexer.index_head_dim))
        index_queries = _turned(module, indexer.q_layernorm(heads[:, :-1]), tables)
    kv, index_keys, tables = (
        segments.with_earlier((module, part), rows)
        for part, rows in enumerate([kv, heads[:, -1:], tables])
    )
    queries = (rows.split(segments.query_counts) for rows in (q, index_queries))
    pieces = []
    for own, asking, tokens in zip(*queries, segments.sequences, strict=True):
        blocks = tokens[: len(tokens) // block * block].view(-1, block)
        with torch.no_grad():
            means = indexer.k_layernorm(index_keys[blocks].float().mean(1).to(index_keys.dtype))
            keys = _turned(module, means, tables[blocks[:, 0]])[:, 0]
        index = Index(asking, keys, block, indexer.token_budget // block)
        k, v = kv.index_select(0, tokens).chunk(2, dim=1)
        pieces.append(sequence_attention(own, k, v, index, module.scaling))
    return torch.cat(pieces)


def _turned(module: Any, heads: Tensor, tables: Tensor) -> Tensor:
    """`tables` has each token's cosines, then its sines."""
    cos, sin = tables.chunk(2, dim=1)
    return sys.modules[type(module).__module__].apply_rotary_pos_emb(heads, cos=cos, sin=sin)
