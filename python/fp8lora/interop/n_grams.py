"""Qwen4's n-gram embeddings on a packed row.

The stock module looks a few tokens back. So it gets a row in which each segment has a lead-in: its
own earlier tokens, or padding where its sequence has none.
"""

from typing import Any

import numpy as np
from torch import Tensor

from fp8lora.interop.attention import PADDING, SEGMENTS
from fp8lora.interop.packed import stock_class
from fp8lora.ops.ordered import take_rows
from fp8lora.ops.transfer import to_device

_NOT_PASSED_ON = {"position_embeddings", "attention_mask", "cache"}


def call(module: Any, x: Tensor, token_ids: Tensor, options: dict[str, Any]) -> Tensor:
    """As its layer would, given that layer's keywords."""
    if "past_key_values" in options:  # transformers renamed it, and began to pass the others on
        own = {name: options[name] for name in options.keys() & {PADDING, SEGMENTS}}
        return module(x, token_ids, options["past_key_values"], **own)
    own = {name: options[name] for name in options.keys() - _NOT_PASSED_ON}
    return module(x, token_ids, options.get("cache"), **own)


def forward(
    module: Any, /, hidden_states: Tensor, input_ids: Tensor, *_: Any, **kwargs: Any
) -> Tensor:
    """`[1, row, streams * hidden]` in and out."""
    segments, table = kwargs[SEGMENTS], module.ple_embedding
    reach = module.short_conv_state_len + table.context_len
    x = segments.with_earlier(module, hidden_states[0], reach)
    ids = segments.with_earlier(table, input_ids[0], reach)
    earlier, padding, places, is_own = len(x) - input_ids.shape[1], np.full(reach, -1), [], []
    for segment, count in enumerate(segments.query_counts):
        places.append(np.r_[padding, earlier + segments.tokens_of(segment)][-(reach + count) :])
        is_own.append(np.arange(reach + count) >= reach)
    rows = to_device(np.concatenate(places), x.device)
    is_real, rows = rows[None] >= 0, rows.clamp_min(0)
    inputs = take_rows(x, rows)[None], ids[rows].where(is_real, table.eos_token_id)
    result = stock_class(module).forward(module, *inputs, None, conv_mask=is_real)
    return result.index_select(1, to_device(np.flatnonzero(np.concatenate(is_own)), x.device))
