"""One layer that guesses the policy's next tokens.

Each token that the policy reads leaves *features*, a mix of three of its hidden states, and from
those a key and a value. A draft starts from the last token's features, and each further draft from
the one before it:

    state, next token -> join -> attention to the features' keys -> MLP -> state -> the frozen head

So the keys are written by the policy's own step, and drafting writes nothing to the cache.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8lora.ops.attention import fp8_cache, paged
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import capped
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.projection import Projection, Stored
from fp8lora.runtime.model import Model
from fp8lora.runtime.parts import Norm
from fp8lora.runtime.scoring.logits import Head

WINDOW = 1024  # keys that a draft sees, at most
SHORTLIST = 32768  # commonest tokens that it guesses among: the whole head would outweigh the layer
FP8_WIDTH = 1024  # From this hidden size on, a draft's time goes to reading its matrices.

_EPS, _ROTARY_BASE = 1e-6, 1e4
_GEMM_ROWS = 16  # The FP8 kernel takes whole multiples.


class Heads(NamedTuple):
    """Those of one of the policy's layers, so that the drafter's pages are of the same kind."""

    queries: int
    keys: int
    dim: int
    window: int | None


class Drafter(nn.Module):
    """Its state is its matrices and `counts`. It reads the policy's frozen tensors in place.

    A wide one reads FP8 copies of its matrices, unless gradients are on.
    """

    counts: Tensor  # of each token, in what it has learned from

    def __init__(self, policy: Model, heads: Heads, after_head: Head) -> None:
        super().__init__()
        self.heads, self.logit_divisor, self._cap = heads, after_head.divisor or 1.0, after_head.cap
        self.window, self.scale = min(WINDOW, heads.window or WINDOW), heads.dim**-0.5
        layers = len(policy.layers)
        self.tapped_layers = min(1, layers - 1), (layers - 1) // 2
        self.head, self.final_norm = policy.head, policy.final_norm
        self._embeddings = policy.embeddings.get_parameter("weight").detach()
        (vocabulary, hidden), device = self.head.shape, self.head.device
        generator = torch.Generator(device).manual_seed(0)

        def matrix(rows: int, columns: int, gain: float = 1.0) -> nn.Parameter:
            drawn = self.head.new_empty(rows, columns).normal_(generator=generator)
            return nn.Parameter(drawn.mul_(gain * columns**-0.5))

        self.mix, self.join = matrix(hidden, 3 * hidden), matrix(hidden, 2 * hidden)
        self.qkv = matrix((heads.queries + 2 * heads.keys) * heads.dim, hidden)
        self.output = matrix(hidden, heads.queries * heads.dim, gain=0.0)
        self.gate_up, self.down = matrix(4 * hidden, hidden), matrix(hidden, 2 * hidden, gain=0.0)
        self.register_buffer("counts", self.head.new_zeros(vocabulary, dtype=torch.int64))

        self.shortlist = torch.arange(min(SHORTLIST, vocabulary), device=device)
        self.short_head = self.head[self.shortlist]  # the commonest first
        self._norm = Norm(self.head.new_ones(hidden), _EPS)
        self._head_ones = self.head.new_ones(heads.dim)
        steps = torch.arange(0, heads.dim, 2, device=device).repeat(2)
        self._frequencies = _ROTARY_BASE ** (-steps / heads.dim)
        self._copies = {
            weight: Projection([_in_fp8(weight)], activations="bf16")
            for weight in (*self.parameters(), self.short_head)
            if hidden >= FP8_WIDTH and len(weight) % _GEMM_ROWS == 0
        }

    @property
    def learned_tokens(self) -> int:
        return int(self.counts.sum())

    @torch.no_grad()
    def refresh(self) -> None:
        """After its state has changed. In place, since CUDA graphs read the results."""
        commonest = self.counts.argsort(descending=True, stable=True)  # Low ids win ties.
        self.shortlist.copy_(commonest[: len(self.shortlist)])
        torch.index_select(self.head, 0, self.shortlist, out=self.short_head)
        for weight, copy in self._copies.items():
            [old], new = copy.parts, _in_fp8(weight)
            old.qdata.copy_(new.qdata)
            old.scale.copy_(new.scale)

    def features(self, states: Sequence[Tensor]) -> Tensor:
        """From the outputs of `tapped_layers` and of the last norm, each `[tokens, hidden]`."""
        return self._times(self._side_by_side(states), self.mix)

    def rotary(self, positions: Tensor) -> Rotary:
        angles = positions[None, :, None] * self._frequencies
        tables = angles.cos().to(self.head.dtype), angles.sin().to(self.head.dtype)
        return Rotary(self.heads.queries, *tables, self._head_ones, self._head_ones, _EPS)

    def project(self, x: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[tokens, heads, dim]`."""
        q, k = _Rotated.apply(qkv := self._qkv(x), rotary)
        return q[0], k[0], qkv[0, :, -self.heads.keys :]

    def remember(self, features: Tensor, rotary: Rotary, cache: paged.Paged, slots: Tensor) -> None:
        """Puts the keys and values of `project` in their pages."""
        if cache.scales is not None:
            _, k, v = self.project(features, rotary)
            return fp8_cache.store(k[None], v[None], cache, slots)
        rotary.to_cache(self._qkv(features), cache.keys, cache.values, slots)

    def forward(
        self, state: Tensor, tokens: Tensor, rotary: Rotary, attend: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The state after `tokens`."""
        embedded = F.embedding(tokens, self._embeddings)
        x = self._times(self._side_by_side([state, embedded]), self.join)
        x = self._times(attend(self.project(x, rotary)[0]).flatten(1), self.output, onto=x)
        gated = _Gated.apply(self._times(self._norm(x), self.gate_up))
        return self._times(gated, self.down, onto=x)

    def logits(self, normed: Tensor, short_head: Tensor) -> Tensor:
        """Capped as the policy's are, and not yet divided."""
        logits = self._times(normed, short_head)
        return capped(logits, self._cap).to(logits.dtype) if self._cap else logits

    def _times(self, x: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
        """`onto + x @ weight.T`, which may overwrite `onto`."""
        if weight in self._copies and not torch.is_grad_enabled():
            return self._copies[weight].forward(Operand(x), onto=onto)[0]
        return F.linear(x, weight) if onto is None else F.linear(x, weight) + onto

    def _qkv(self, x: Tensor) -> Tensor:
        return self._times(self._norm(x), self.qkv).view(1, len(x), -1, self.heads.dim)

    def _side_by_side(self, parts: Sequence[Tensor]) -> Tensor:
        return self._norm(torch.stack(list(parts), dim=1).flatten(0, 1)).view(len(parts[0]), -1)


def _in_fp8(weight: Tensor) -> Stored:
    row = 1, weight.shape[1]
    qdata, scale = torch.ops.fp8lora.quantize(weight.detach(), row)
    return Stored(qdata, scale, row)


# The public ops of these two stages have their gradients in plain PyTorch, at many times the cost.


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        ctx.rotary = rotary
        ctx.save_for_backward(qkv)
        return rotary.forward(qkv)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor, None]:
        (qkv,), gradients = ctx.saved_tensors, (dq, dk, torch.zeros_like(dk))
        return ctx.rotary.backward(gradients, qkv, Quantization()).value.view_as(qkv), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return stages.swiglu(gate_up, Quantization()).value

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        return stages.swiglu_backward(dy, gate_up, Quantization()).value
