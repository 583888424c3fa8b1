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
    inputs: Tensor  # for each batch in turn, `[members, context + longest]` tokens, flattened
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


def _forward(net: Any, /, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """`[1, row, hidden]` in and out."""
    segments, context = kwargs[SEGMENTS], net.conv_kernel_size - 1
    layout = _lay_out(segments, context)

    def in_batches(x: Tensor) -> tuple[Tensor, ...]:
        zeros_then_tokens = F.pad(x.squeeze(0), (0, 0, 1, 0))
        return take_rows(zeros_then_tokens, layout.inputs).split(layout.sizes)

    log_decay = -net.A_log.float().exp() * F.softplus(
        net.in_proj_a(hidden_states).float() + net.dt_bias
    )
    inputs = net.in_proj_qkv(hidden_states), log_decay, net.in_proj_b(hidden_states).sigmoid()
    states: dict[int, Tensor] = {}
    results = []
    for batch, *flat in zip(layout.batches, *map(in_batches, inputs), strict=True):
        qkv, *gates = (x.unflatten(0, (len(batch.members), -1)) for x in flat)
        # With no decay and no update, padding leaves the state as it is.
        log_decay, update = (gate[:, context:] * batch.is_real for gate in gates)
        parents = [segments.parents[member] for member in batch.members]
        start = None if parents[0] is None else torch.stack([states[p] for p in parents])
        result, end = _mix(net, qkv, log_decay, update, start, segments.shares_keys)
        if segments.shares_keys:
            states.update(zip(batch.members, end, strict=True))
        results.append(result.flatten(0, 1))

    mixed = torch.cat(results).index_select(0, layout.outputs)
    gate = net.in_proj_z(hidden_states)
    normed = net.norm(mixed.reshape(-1, net.head_v_dim), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(gate.shape))


def _mix(
    net: Any, qkv: Tensor, log_decay: Tensor, update: Tensor, start: Tensor | None, with_end: bool
) -> tuple[Tensor, Tensor]:
    """The convolution, which uses up `qkv`'s context, and the delta rule."""
    modeling = sys.modules[type(net).__module__]
    qkv = modeling.causal_conv1d_fn(
        qkv.mT, net.conv1d.weight.squeeze(1), net.conv1d.bias, activation=net.activation
    ).mT[:, net.conv_kernel_size - 1 :]
    q, k, v = qkv.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
    q, k = (
        x.unflatten(-1, (-1, net.head_k_dim)).repeat_interleave(
            net.num_v_heads // net.num_k_heads, 2
        )
        for x in (q, k)
    )
    return modeling.torch_chunk_gated_delta_rule(
        q,
        k,
        v.unflatten(-1, (-1, net.head_v_dim)),
        g=log_decay,
        beta=update,
        initial_state=start,
        output_final_state=with_end,
        use_qk_l2norm_in_kernel=True,
    )


@functools.lru_cache(maxsize=1)  # Every layer of a pass asks for the same one.
def _lay_out(segments: Segments, context: int) -> _Layout:
    """Tokens count from 1 here, and 0 is the row of zeros before a sequence."""
    lengths = np.array(segments.query_counts)
    firsts, total = np.cumsum(lengths) - lengths, lengths.sum()
    depths: list[int] = []
    histories: list[np.ndarray] = []  # a segment's context, then its own tokens
    alike = defaultdict(list)  # At one depth, and within a factor of two in length.
    for index, (length, parent) in enumerate(
        zip(segments.query_counts, segments.parents, strict=True)
    ):
        before = np.zeros(context, int) if parent is None else histories[parent][lengths[parent] :]
        histories.append(np.r_[before, 1 + firsts[index] + np.arange(length)])
        depths.append(0 if parent is None else depths[parent] + 1)
        alike[depths[index], ((length - 1) // _CHUNK).bit_length()].append(index)

    batches, inputs, sizes = [], [], []
    places, filled = np.empty_like(lengths), 0
    for _, members in sorted(alike.items()):
        longest = int(lengths[members].max())
        for member in members:
            # Any tokens will do as padding. A GPU adds up one row's many repeats slowly.
            padding = 1 + (firsts[member] + np.arange(lengths[member], longest)) % total
            inputs += [histories[member], padding]
            places[member], filled = filled, filled + longest
        is_real = np.arange(longest)[:, None] < lengths[members, None, None]
        batches.append(_Batch(members, to_device(is_real, segments.device, torch.bool)))
        sizes.append(len(members) * (context + longest))
    outputs = np.arange(total) + np.repeat(places - firsts, lengths)
    on_device = functools.partial(to_device, device=segments.device)
    return _Layout(batches, on_device(np.concatenate(inputs)), sizes, on_device(outputs))
