"""transformers' gated delta net, on a packed row.

A token reaches later ones through a short convolution and through a recurrent state. A segment
starts both from its parent's end, or from zeros, so a shared prompt is computed once. Segments of
like length run as one batch, on the kernels that transformers chooses.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import convolution
from ..ops.ordered import take_rows
from ..ops.segments import Segments
from ..ops.transfer import to_device
from .attention import SEGMENTS

_CHUNK = 64  # The rule pads to this many tokens itself.


class _Batch(NamedTuple):
    members: list[int]  # segments
    is_real: Tensor  # [members, longest, 1]


class _Layout(NamedTuple):
    batches: list[_Batch]  # parents come first
    inputs: Tensor  # for each batch in turn, `[members, longest]` tokens, flattened
    sizes: list[int]  # each batch's share of those
    outputs: Tensor  # each token's place among the batches' results


@contextmanager
def packed_delta_nets(nets: Iterable[nn.Module]) -> Iterator[None]:
    """Must also cover the backward pass, in which gradient checkpointing runs them again."""
    stock: dict[nn.Module, type] = {net: type(net) for net in nets}
    try:
        for net, cls in stock.items():
            net.__class__ = _packed_class(cls)  # `train()` may discard an instance's `forward`.
        yield
    finally:
        for net, cls in stock.items():
            net.__class__ = cls


@functools.cache
def _packed_class(stock: type) -> type:
    return type(stock.__name__, (stock,), {"forward": _forward, "__module__": stock.__module__})


def stock_class(net: nn.Module) -> type:
    """Its class outside `packed_delta_nets`."""
    cls = type(net)
    return cls.__base__ if cls.forward is _forward and cls.__base__ else cls


def call(net: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    """As its layer would, given that layer's keywords."""
    del options["position_embeddings"]
    options.pop("position_ids", None)
    if "past_key_values" in options:  # transformers renamed both
        options["cache_params"] = options.pop("past_key_values")
    return net(hidden_states=x, **options)


def _forward(net: Any, /, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """For a layer that has no plan. `[1, row, hidden]` in and out."""
    segments, x = kwargs[SEGMENTS], hidden_states[0]
    qkv = convolution.reference(net.in_proj_qkv(x), net.conv1d.weight.squeeze(1), segments)
    mixed, gates = mix(net, qkv, x, segments), net.in_proj_z(x)
    normed = net.norm(mixed.reshape(-1, net.head_v_dim), gates.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(1, *gates.shape))


def mix(net: Any, qkv: Tensor, x: Tensor, segments: Segments) -> Tensor:
    """The delta rule, on the convolved `qkv`. The net's input `x` sets its decay and its strength.

    All have a row for each token.
    """
    log_decay = -net.A_log.float().exp() * F.softplus(net.in_proj_a(x).float() + net.dt_bias)
    inputs = qkv, log_decay, net.in_proj_b(x).sigmoid()
    if segments.is_rows:
        rows = (tensor.unflatten(0, (-1, segments.most_queries)) for tensor in inputs)
        return _rule(net, *rows)[0].flatten(0, 1)

    layout = _lay_out(segments)
    in_batches = (take_rows(tensor, layout.inputs).split(layout.sizes) for tensor in inputs)
    states: dict[int, Tensor] = {}
    results = []
    for batch, *flat in zip(layout.batches, *in_batches, strict=True):
        qkv, *gates = (tensor.unflatten(0, (len(batch.members), -1)) for tensor in flat)
        # With no decay and no update, padding leaves the state as it is.
        log_decay, update = (gate * batch.is_real for gate in gates)
        parents = [segments.parents[member] for member in batch.members]
        start = None if parents[0] is None else torch.stack([states[p] for p in parents])
        result, end = _rule(net, qkv, log_decay, update, start=start, with_end=segments.shares_keys)
        if segments.shares_keys:
            states.update(zip(batch.members, end, strict=True))
        results.append(result.flatten(0, 1))
    return torch.cat(results).index_select(0, layout.outputs)


def _rule(
    net: Any, *inputs: Tensor, start: Tensor | None = None, with_end: bool = False
) -> tuple[Tensor, Tensor]:
    qkv, log_decay, update = inputs
    q, k, v = qkv.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
    copies = net.num_v_heads // net.num_k_heads
    q, k = (x.unflatten(-1, (-1, net.head_k_dim)).repeat_interleave(copies, 2) for x in (q, k))
    result, end = sys.modules[type(net).__module__].torch_chunk_gated_delta_rule(
        q,
        k,
        v.unflatten(-1, (-1, net.head_v_dim)),
        g=log_decay,
        beta=update,
        initial_state=start,
        output_final_state=with_end,
        use_qk_l2norm_in_kernel=True,
    )
    return result.flatten(2), end


@functools.lru_cache(maxsize=1)  # Every layer of a pass asks for the same one.
def _lay_out(segments: Segments) -> _Layout:
    lengths = np.array(segments.query_counts)
    firsts, total = np.cumsum(lengths) - lengths, lengths.sum()
    depths: list[int] = []
    alike = defaultdict(list)  # At one depth, and within a factor of two in length.
    for index, parent in enumerate(segments.parents):
        depths.append(0 if parent is None else depths[parent] + 1)
        alike[depths[index], ((segments.query_counts[index] - 1) // _CHUNK).bit_length()].append(
            index
        )

    batches, inputs, sizes = [], [], []
    places, filled = np.empty_like(lengths), 0
    for _, members in sorted(alike.items()):
        longest = int(lengths[members].max())
        for member in members:
            # The next tokens will do as padding. A GPU adds up one row's many repeats slowly.
            inputs.append((firsts[member] + np.arange(longest)) % total)
            places[member], filled = filled, filled + longest
        is_real = np.arange(longest)[:, None] < lengths[members, None, None]
        batches.append(_Batch(members, to_device(is_real, segments.device, torch.bool)))
        sizes.append(len(members) * longest)
    outputs = np.arange(total) + np.repeat(places - firsts, lengths)
    on_device = functools.partial(to_device, device=segments.device)
    return _Layout(batches, on_device(np.concatenate(inputs)), sizes, on_device(outputs))
