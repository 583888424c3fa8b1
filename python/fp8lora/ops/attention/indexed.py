"""Attention over the blocks of keys that an indexer picks, in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import attention_of_any_shape, without_autocast

_QUERIES = 512  # at a time: each has a score for every head and block, and a mask over the keys


class Index(NamedTuple):
    """A query sees its `budget` best among the whole blocks so far, and its own unfinished one."""

    queries: Tensor  # [tokens, heads, dim]
    keys: Tensor  # [whole blocks, dim]
    block: int  # tokens
    budget: int  # blocks

    def sees(self, rows: slice, end: int) -> Tensor:
        """`[queries, end]`, for `rows` of `queries` that are the last of the first `end` tokens."""
        queries, keys = self.queries[rows].float(), self.keys[: end // self.block].float()
        places = torch.arange(end, device=keys.device)
        own = places[end - len(queries) :, None]
        is_whole = places[: len(keys)] < (own + 1) // self.block
        with without_autocast(keys.device):
            scores = (queries @ keys.T).relu_().sum(1).where(is_whole, -torch.inf)
        # Ties go to the earlier block, so a choice does not depend on what else is in the row.
        best = scores.argsort(descending=True, stable=True)[:, : self.budget]
        sees = F.pad((~is_whole).scatter_(1, best, True), (0, 1), value=True)
        return sees[:, places // self.block] & (places <= own)


def sequence_attention(q: Tensor, k: Tensor, v: Tensor, index: Index, scale: float) -> Tensor:
    """`[tokens, heads, dim]` in and out. The queries are those of the last keys."""
    # With a mask, torch's fused kernels take no grouped heads. So each key head is a batch.
    q = q.unflatten(1, (k.shape[1], -1)).movedim(0, 2)
    k, v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    pieces, end = [], k.shape[2] - q.shape[2]
    for number, own in enumerate(q.split(_QUERIES, dim=2)):
        end += own.shape[2]
        sees = index.sees(slice(number * _QUERIES, (number + 1) * _QUERIES), end)
        keys, values = k[:, :, :end], v[:, :, :end]
        with attention_of_any_shape():
            pieces.append(F.scaled_dot_product_attention(own, keys, values, sees, scale=scale))
    return torch.cat(pieces, dim=2).flatten(0, 1).transpose(0, 1)
