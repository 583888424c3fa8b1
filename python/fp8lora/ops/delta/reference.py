"""What the gated delta rule computes, in chunks that begin at fixed positions.

The state is kept only at the chunks' boundaries. A sequence that goes on redoes its open chunk, in
which no row depends on a later one. So a token's bits do not depend on where its step begins.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lora.ops.backend import without_autocast

CHUNK = 16  # tokens, as `kChunk` in `csrc/delta/params.h`
_NORM_EPSILON = 1e-6


class Inputs(NamedTuple):
    q: Tensor  # [tokens, key heads, key dim], of any length
    k: Tensor
    v: Tensor  # [tokens, heads, dim]
    decay: Tensor  # [tokens, heads]: logits
    strength: Tensor
    log_rate: Tensor  # [heads], of the decay
    decay_bias: Tensor

    def of_tokens(self, tokens: slice) -> Self:
        return type(self)._make([*(x[tokens] for x in self[:5]), *self[5:]])

    def log_decay(self) -> Tensor:
        return -_widened(self.log_rate).exp() * F.softplus(_widened(self.decay) + self.decay_bias)

    def log_strength(self) -> Tensor:
        return F.logsigmoid(_widened(self.strength))


class Past(NamedTuple):
    state: Tensor  # [heads, key dim, dim], at a boundary
    open_rows: Tensor  # [tokens since then, heads, key dim + dim + 2]: k, v and the two logits


def sequence_reference(x: Inputs, past: Past | None = None, drafts: int = 0) -> tuple[Tensor, Past]:
    """The output `[tokens, heads, dim]` of one sequence's next tokens. Differentiable.

    The state that it returns has none of the last `drafts` tokens, so those can be taken back.
    """
    (tokens, heads, dim), key_dim = x.v.shape, x.k.shape[2]
    q, k = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (x.q, x.k))
    rows = torch.cat([k, x.v, x.decay[..., None], x.strength[..., None]], dim=2)
    state, redone = past or Past(_widened(rows.new_zeros(heads, key_dim, dim)), rows[:0])
    rows = torch.cat([redone, rows])
    padding = -len(rows) % CHUNK
    whole = torch.cat([_padded(q, len(redone), padding), _padded(rows, 0, padding)], dim=2)
    settled = (len(rows) - min(drafts, tokens - 1)) // CHUNK * CHUNK
    outputs, kept = [], state
    for end, chunk in zip(range(CHUNK, len(whole) + 1, CHUNK), whole.split(CHUNK), strict=True):
        *qkv, logits = chunk.split([key_dim, key_dim, dim, 2], dim=2)
        with without_autocast(state.device):
            output, state = _chunk(Inputs._make([*qkv, *logits.unbind(2), *x[5:]]), state)
        outputs.append(output)
        kept = state if end == settled else kept
    output = torch.cat(outputs)[len(redone) :][:tokens].to(x.v.dtype)
    return output, Past(kept, rows[settled:])


def _chunk(x: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the next state. `csrc/delta/chunk.cuh` has this in symbols."""
    q, k, v = (_widened(each).transpose(0, 1) for each in x[:3])
    q, k = (each * (each.square().sum(2, True) + _NORM_EPSILON).rsqrt() for each in (q, k))
    q, written = q / q.shape[2] ** 0.5, k * x.log_strength().exp().T[..., None]
    log_kept = x.log_decay().cumsum(0).T[..., None]
    kept, between = log_kept.exp(), (log_kept - log_kept.mT).tril().exp().tril()
    lower = (k @ written.mT * between).tril(-1)
    missing = v - kept * (k @ state)
    errors = torch.linalg.solve_triangular(lower, missing, upper=False, unitriangular=True)
    output = kept * (q @ state) + (q @ written.mT * between) @ errors
    return output.transpose(0, 1), kept[:, -1:] * state + (written.mT * between[:, -1:]) @ errors


def _padded(rows: Tensor, before: int, after: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, 0, before, after))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
