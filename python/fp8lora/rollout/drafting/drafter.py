"""One layer that guesses the policy's next tokens.

Each token that the policy reads leaves *features*, a mix of three of its hidden states, and from
those a key and a value. A draft starts from the last token's features, and each further draft from
the one before it:

    state, next token -> join -> attention to the features' keys -> MLP -> state -> the frozen head

So the keys are written by the policy's own step, and drafting writes nothing to the cache.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8lora.ops.attention import fp8_cache, paged
from fp8lora.ops.elementwise.fused_reference import capped
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.runtime.model import Model
from fp8lora.runtime.scoring.logits import Head

WINDOW = 1024  # keys that a draft sees, at most
SHORTLIST = 32768  # commonest tokens that it guesses among: the whole head would outweigh the layer

_EPS, _ROTARY_BASE = 1e-6, 1e4

Tables = tuple[Tensor, Tensor]  # cosines and sines, `[1, tokens, dim]`


class Heads(NamedTuple):
    """Those of one of the policy's layers, so that the drafter's pages are of the same kind."""

    queries: int
    keys: int
    dim: int
    window: int | None


class Drafter(nn.Module):
    """Its state is its matrices and `counts`. It reads the policy's frozen tensors in place."""

    counts: Tensor  # of each token, in what it has learned from

    def __init__(self, policy: Model, heads: Heads, after_head: Head) -> None:
        super().__init__()
        self.heads, self.logit_divisor, self._cap = heads, after_head.divisor or 1.0, after_head.cap
        self.window, self.scale = min(WINDOW, heads.window or WINDOW), heads.dim**-0.5
        layers = len(policy.layers)
        self.tapped_layers = min(1, layers - 1), (layers - 1) // 2
        self.head, self._final_norm = policy.head, policy.final_norm
        self._embeddings = policy.embeddings.get_parameter("weight").detach()
        vocabulary, hidden = self.head.shape
        generator = torch.Generator().manual_seed(0)

        def matrix(rows: int, columns: int, gain: float = 1.0) -> nn.Parameter:
            drawn = torch.randn(rows, columns, generator=generator) * (gain * columns**-0.5)
            return nn.Parameter(drawn.to(self.head))

        self.mix, self.join = matrix(hidden, 3 * hidden), matrix(hidden, 2 * hidden)
        self.qkv = matrix((heads.queries + 2 * heads.keys) * heads.dim, hidden)
        self.output = matrix(hidden, heads.queries * heads.dim, gain=0.0)
        self.gate_up, self.down = matrix(4 * hidden, hidden), matrix(hidden, 2 * hidden, gain=0.0)
        self.register_buffer("counts", self.head.new_zeros(vocabulary, dtype=torch.int64))

        self.shortlist = torch.arange(min(SHORTLIST, vocabulary), device=self.head.device)
        self.short_head = self.head[self.shortlist]
        self._ones, self._head_ones = self.head.new_ones(hidden), self.head.new_ones(heads.dim)
        steps = torch.arange(0, heads.dim, 2, device=self.head.device).repeat(2)
        self._frequencies = _ROTARY_BASE ** (-steps / heads.dim)

    def features(self, states: Sequence[Tensor]) -> Tensor:
        """From the outputs of `tapped_layers` and of the last norm, each `[tokens, hidden]`."""
        return F.linear(self._side_by_side(states), self.mix)

    def tables(self, positions: Tensor) -> Tables:
        angles = positions[None, :, None] * self._frequencies
        return angles.cos().to(self.head.dtype), angles.sin().to(self.head.dtype)

    def project(self, x: Tensor, tables: Tables) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[tokens, heads, dim]`."""
        qkv, ones = self._qkv(x), self._head_ones
        q, k = torch.ops.fp8lora.norm_rotary(qkv, ones, ones, *tables, self.heads.queries, _EPS)
        return q[0], k[0], qkv[0, :, -self.heads.keys :]

    def remember(self, features: Tensor, tables: Tables, cache: paged.Paged, slots: Tensor) -> None:
        """Puts the keys and values of `project` in their pages."""
        if cache.scales is not None:
            _, k, v = self.project(features, tables)
            return fp8_cache.store(k[None], v[None], cache, slots)
        rotary = Rotary(self.heads.queries, *tables, self._head_ones, self._head_ones, _EPS)
        rotary.to_cache(self._qkv(features), cache.keys, cache.values, slots)

    def forward(
        self, state: Tensor, tokens: Tensor, tables: Tables, attend: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The state after `tokens`, and the shortlist's logits for the ones that follow them."""
        x = F.linear(self._side_by_side([state, F.embedding(tokens, self._embeddings)]), self.join)
        attended = F.linear(attend(self.project(x, tables)[0]).flatten(1), self.output)
        x, normed, *_ = torch.ops.fp8lora.rms_norm(attended, x, self._ones, _EPS)
        x = x + F.linear(torch.ops.fp8lora.swiglu(F.linear(normed, self.gate_up))[0], self.down)
        return x, self.short_logits(self._final_norm(x))

    def short_logits(self, normed: Tensor) -> Tensor:
        """Capped as the policy's are, and not yet divided."""
        logits = F.linear(normed, self.short_head)
        return capped(logits, self._cap) if self._cap else logits

    @torch.no_grad()
    def renew_shortlist(self) -> None:
        """In place, since CUDA graphs read it. Ties go to low ids, as the commoner tokens."""
        commonest = self.counts.argsort(descending=True, stable=True)
        self.shortlist.copy_(commonest[: len(self.shortlist)])
        torch.index_select(self.head, 0, self.shortlist, out=self.short_head)

    def _qkv(self, x: Tensor) -> Tensor:
        normed = torch.ops.fp8lora.rms_norm(x, None, self._ones, _EPS)[1]
        return F.linear(normed, self.qkv).view(1, len(x), -1, self.heads.dim)

    def _side_by_side(self, parts: Sequence[Tensor]) -> Tensor:
        rows = torch.stack(list(parts), dim=1).flatten(0, 1)
        return torch.ops.fp8lora.rms_norm(rows, None, self._ones, _EPS)[1].view(len(parts[0]), -1)
