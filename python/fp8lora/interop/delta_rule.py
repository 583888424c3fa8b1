"""A delta net's recurrence over the segments of one row.

A segment starts from its parent's last state, or a prefix's, so a shared prompt is computed once.
"""

import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta import rule as own_rule
from fp8lora.ops.delta.reference import Inputs
from fp8lora.ops.transfer import to_device

_CHUNK = 64  # The rule pads to this many tokens itself.
_OLDEST_FLA = Version("0.6")


class _Generation(NamedTuple):
    """Segments that are equally far from a root."""

    members: list[int]
    lengths: list[int]
    starts: Tensor
    starts_on_host: Tensor


def qkv_widths(net: Any) -> tuple[int, int, int]:
    return net.key_dim, net.key_dim, net.value_dim


class Interleaving(NamedTuple):
    """Columns in a run for each key head, which has its share of every part, as in Qwen3-Next."""

    heads: int
    widths: Sequence[int]  # of the whole parts

    def apart(self, x: Tensor) -> Tensor:
        shares = x.unflatten(1, (self.heads, -1)).split([w // self.heads for w in self.widths], 2)
        return torch.cat([share.flatten(1) for share in shares], dim=1)

    def together(self, x: Tensor) -> Tensor:
        parts = [part.unflatten(1, (self.heads, -1)) for part in x.split(list(self.widths), 1)]
        return torch.cat(parts, dim=2).flatten(1)


def interleaving_of(net: Any) -> Interleaving | None:
    """Of q, k, v and the output's gates, if one layer makes them all."""
    if not hasattr(net, "in_proj_qkvz"):
        return None
    return Interleaving(net.num_k_heads, (*qkv_widths(net), net.value_dim))


def small_gates_of(net: Any) -> tuple[str, ...]:
    """The layers that give the logits of the decay, `a`, and of the strength, `b`."""
    return ("in_proj_ba",) if interleaving_of(net) else ("in_proj_a", "in_proj_b")


def logits_of(net: Any, x: Tensor) -> Tensor:
    return torch.cat([getattr(net, name)(x) for name in small_gates_of(net)], dim=1)


def inputs_of(net: Any, qkv: Sequence[Tensor], logits: Tensor) -> Inputs:
    """From the convolved `qkv` and the small gates' `logits`, all with a row a token."""
    (q, k, v), (decay, strength) = qkv, logits.chunk(2, dim=1)
    if runs := interleaving_of(net):
        strength, decay = runs._replace(widths=[net.num_v_heads] * 2).apart(logits).chunk(2, dim=1)
    q, k = (x.unflatten(1, (-1, net.head_k_dim)) for x in (q, k))
    v = v.unflatten(1, (-1, net.head_v_dim))
    return Inputs(q, k, v, decay, strength, net.A_log, net.dt_bias)


def as_logits(net: Any, decay: Tensor, strength: Tensor) -> Tensor:
    """Undoes what `inputs_of` does to them."""
    if runs := interleaving_of(net):
        return runs._replace(widths=[net.num_v_heads] * 2).together(torch.cat([strength, decay], 1))
    return torch.cat([decay, strength], dim=1)


def why_borrowed(net: Any) -> str | None:
    """Why another library's rule runs, which the sampler could not repeat bit for bit."""
    if all(
        own_rule.has_kernel(w, net.head_k_dim, net.head_v_dim) for w in (net.A_log, net.dt_bias)
    ):
        return None
    return f"our delta rule needs Hopper, bf16 and heads of {own_rule.KERNEL_DIM}"


def reaching_back(
    net: Any, enter: Callable[[Tensor, Segments], Sequence[Tensor]], x: Tensor, segments: Segments
) -> Sequence[Tensor]:
    """`enter(x, segments)`, which projects and convolves, and returns tensors with a row a token.

    After a prefix it takes that prefix's last rows again, as the convolution reads them.
    """
    rows = segments.with_earlier(net.conv1d, x, net.conv_kernel_size)
    if count := len(rows) - len(x):
        return [result[count:] for result in enter(rows, segments.behind(count))]
    return enter(rows, segments)


def mix(
    net: Any,
    qkv: Sequence[Tensor],
    logits: Tensor,
    segments: Segments,
    *,
    saves_states: bool = False,
) -> Tensor:
    """With `saves_states`, a borrowed backward is handed each chunk's state by its forward."""
    x = inputs_of(net, qkv, logits)
    if why_borrowed(net) is None and (own_rule.fits_kernel(x) or not x.q.is_cuda):
        return own_rule.mix(x, segments, net)
    inputs = x.q, x.k, x.v, x.log_decay(), x.strength.sigmoid()
    rule = functools.partial(_padded, net)
    if x.q.is_cuda and fla_rule():
        rule = functools.partial(_ragged, saves_states)
    return segments.recur(net, functools.partial(_by_generation, rule, inputs, segments))


def _by_generation(
    rule: Callable[..., Any], inputs: Sequence[Tensor], segments: Segments, root: Tensor | None
) -> tuple[Tensor, Any]:
    """The result, and the state of a row that makes a prefix."""
    generations = segments.once(_generations)
    if len(generations) == 1 and root is None:
        result, end = rule(inputs, generations[0], None, bool(segments.makes))
        return result.flatten(1), end[0] if segments.makes else None

    pieces = [tensor.split(segments.query_counts) for tensor in inputs]
    states: dict[int | None, Tensor] = {} if root is None else {None: root}
    results: dict[int, Tensor] = {}
    for generation in generations:
        members, has_children = generation.members, generation is not generations[-1]
        own = [torch.cat([piece[member] for member in members]) for piece in pieces]
        start = torch.stack([states[segments.parents[m]] for m in members]) if states else None
        result, end = rule(own, generation, start, has_children)
        results.update(zip(members, result.split(generation.lengths), strict=True))
        if has_children:
            states.update(zip(members, end, strict=True))
    return torch.cat([results[index] for index in sorted(results)]).flatten(1), None


@functools.cache
def fla_rule() -> Callable[..., Any] | None:
    """flash-linear-attention's, if a release is installed that takes our arguments."""
    if importlib.util.find_spec("fla") is None or Version(version("fla-core")) < _OLDEST_FLA:
        return None
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


def _ragged(
    saves_states: bool,
    inputs: Sequence[Tensor],
    generation: _Generation,
    start: Tensor | None,
    with_end: bool,
) -> tuple[Tensor, Any]:
    """As a batch of one, which also spares it a compilation for each size of batch."""
    rule = fla_rule()
    assert rule is not None
    result, end = rule(
        *(tensor.unsqueeze(0) for tensor in inputs),
        initial_state=start,
        output_final_state=with_end,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=generation.starts,
        cu_seqlens_cpu=generation.starts_on_host,
        disable_recompute=saves_states,
    )
    return result.squeeze(0), end


def _padded(
    net: Any,
    inputs: Sequence[Tensor],
    generation: _Generation,
    start: Tensor | None,
    with_end: bool,
) -> tuple[Tensor, Any]:
    """On transformers' own rule. Zeros neither decay nor update a state, so they can pad."""
    rule = sys.modules[type(net).__module__].torch_chunk_gated_delta_rule
    lengths, alike = generation.lengths, defaultdict(list)  # within a factor of two in length
    for index, length in enumerate(lengths):
        alike[((length - 1) // _CHUNK).bit_length()].append(index)
    pieces = [tensor.split(lengths) for tensor in inputs]
    results: list[Any] = [None] * len(lengths)
    ends = results.copy()
    for _, batch in sorted(alike.items()):
        q, k, v, log_decay, strength = (pad_sequence([p[i] for i in batch], True) for p in pieces)
        result, end = rule(
            *(x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k)),
            v,
            g=log_decay,
            beta=strength,
            initial_state=None if start is None else torch.stack([start[i] for i in batch]),
            output_final_state=with_end,
            use_qk_l2norm_in_kernel=True,
        )
        for row, index in enumerate(batch):
            results[index], ends[index] = (
                result[row, : lengths[index]],
                end[row] if with_end else None,
            )
    return torch.cat(results), ends


def _generations(segments: Segments) -> list[_Generation]:
    generations = []
    for members in segments.generations:
        lengths = [segments.query_counts[member] for member in members]
        starts = np.cumsum([0, *lengths])
        with torch.inference_mode(False):  # they may be saved for a backward later
            tables = to_device(starts, segments.device), torch.from_numpy(starts)
        generations.append(_Generation(members, lengths, *tables))
    return generations
