"""One layer that guesses the policy's next tokens.

Each token that the policy reads leaves *features*, a mix of three of its hidden states. A draft
starts from the last token's features, and each further draft from the one before it:

    state, next token -> join -> attention -> MLP -> norm -> state -> the frozen head

Keys and values come from each token's features, joined with the token that followed it. Further
drafts add none, and ask from the first one's position.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8lora.ops.attention import fp8_cache, paged
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.fused_reference import capped
from fp8lora.ops.elementwise.output_gate import OutputGate
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.projection import Projection, Stored
from fp8lora.rollout.drafting.shape import Shape
from fp8lora.runtime.model import Model
from fp8lora.runtime.parts import Norm
from fp8lora.runtime.scoring.logits import Head

WINDOW = 1024  # keys that a draft sees, at most
SHORTLIST = 32768  # commonest tokens that it guesses among: the whole head would outweigh the layer
FP8_WIDTH = 1024  # From this hidden size on, a draft's time goes to reading its matrices.

_EPS = 1e-6
_FEW_ROWS = 32  # More are multiplied in FP8, which repays the launch that quantizes them.
_GEMM_ROWS = 16  # The FP8 kernel takes whole multiples.


class Entry(NamedTuple):
    """What comes before the attention."""

    stream: Tensor  # [tokens, hidden]
    qkv: Tensor  # [1, tokens, heads, dim]


class Drafter(nn.Module):
    """Its state is its matrices, its norms and `counts`. It reads the policy's frozen tensors in
    place. A wide one reads FP8 copies of its matrices, unless gradients are on.

    A draft is `enter`, `split` or `remember`, the caller's attention, and `leave`.
    """

    counts: Tensor  # of each token, in what it has learned from
    q_norm: Tensor
    k_norm: Tensor
    last_norm: Tensor

    def __init__(self, policy: Model, shape: Shape, after_head: Head) -> None:
        super().__init__()
        self.shape, heads = shape, shape.heads
        self.logit_divisor, self._cap = after_head.divisor or 1.0, after_head.cap
        self.window, self.scale = min(WINDOW, heads.window or WINDOW), heads.dim**-0.5
        self.inherited: frozenset[str] = frozenset()  # tensors that began as the checkpoint's
        layers = len(policy.layers)
        self.tapped_layers = min(1, layers - 1), (layers - 1) // 2
        self.head = policy.head
        self._embeddings = policy.embeddings.get_parameter("weight").detach()
        (vocabulary, hidden), device = self.head.shape, self.head.device
        generator = torch.Generator(device).manual_seed(0)

        def matrix(name: str, gain: float = 1.0) -> nn.Parameter:
            drawn = self.head.new_empty(shape.matrices[name]).normal_(generator=generator)
            return nn.Parameter(drawn.mul_(gain * drawn.shape[1] ** -0.5))

        self.mix, self.join = matrix("mix"), matrix("join")
        self.qkv, self.output = matrix("qkv"), matrix("output", gain=0.0)
        self.gate_up, self.down = matrix("gate_up"), matrix("down", gain=0.0)
        self.register_buffer("q_norm", self.head.new_ones(heads.dim))
        self.register_buffer("k_norm", self.head.new_ones(heads.dim))
        weight = policy.final_norm.weight.detach() + policy.final_norm.offset
        self.register_buffer("last_norm", weight.to(self.head.dtype))
        self.register_buffer("counts", self.head.new_zeros(vocabulary, dtype=torch.int64))

        self.shortlist = torch.arange(min(SHORTLIST, vocabulary), device=device)
        self.short_head = self.head[self.shortlist]  # the commonest first
        self._norm = Norm(self.head.new_ones(hidden), _EPS)
        steps = torch.arange(0, shape.turned, 2, device=device).repeat(2)
        self._frequencies = shape.rotary_base ** (-steps / shape.turned)
        self._phases = self._frequencies.new_tensor([math.pi / 2, 0]).view(2, 1, 1)  # cos and sin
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
        angles = torch.addcmul(self._phases, positions[None, :, None], self._frequencies)
        tables = angles.sin_().to(self.head.dtype).split(1)
        norms, shape = (self.q_norm, self.k_norm, _EPS), self.shape
        return Rotary(shape.heads.queries, tables[0], tables[1], *norms, has_gates=shape.has_gates)

    def enter(self, state: Tensor, tokens: Tensor) -> Entry:
        """`tokens` follow those that left each `state`."""
        embedded = F.embedding(tokens, self._embeddings)
        stream = self._times(self._side_by_side([embedded, state]), self.join)
        qkv = self._times(self._norm(stream), self.qkv)
        return Entry(stream, qkv.view(1, len(qkv), -1, self.shape.heads.dim))

    def split(self, entry: Entry, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[tokens, heads, dim]`."""
        q, k = _Rotated.apply(entry.qkv, rotary)
        return q[0], k[0], entry.qkv[0, :, -self.shape.heads.keys :]

    def remember(self, entry: Entry, rotary: Rotary, cache: paged.Paged, slots: Tensor) -> Tensor:
        """Returns the queries of `split`, and puts its keys and values in their pages."""
        if cache.scales is None:
            return rotary.to_cache(entry.qkv, cache.keys, cache.values, slots)[0]
        q, k, v = self.split(entry, rotary)
        fp8_cache.store(k[None], v[None], cache, slots)
        return q

    def leave(self, entry: Entry, attended: Tensor) -> Tensor:
        """The next state, which is normed. It may overwrite the entry's stream."""
        attended = attended.flatten(1)
        if self.shape.has_gates:
            gates = entry.qkv[0, :, 1 : 2 * self.shape.heads.queries : 2]
            attended = _GatedHeads.apply(attended, gates)
        x = self._times(attended, self.output, onto=entry.stream)
        gated = _Gated.apply(self._times(self._norm(x), self.gate_up))
        return Norm(self.last_norm, _EPS)(self._times(gated, self.down, onto=x))

    def logits(self, normed: Tensor, short_head: Tensor) -> Tensor:
        """Capped as the policy's are, and not yet divided."""
        logits = self._times(normed, short_head)
        return capped(logits, self._cap).to(logits.dtype) if self._cap else logits

    def _times(self, x: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
        """`onto + x @ weight.T`, which may overwrite `onto`."""
        if weight in self._copies and not torch.is_grad_enabled():
            operand = Quantization(x.shape[1]).apply(x) if len(x) > _FEW_ROWS else Operand(x)
            return self._copies[weight].forward(operand, onto=onto)[0]
        return F.linear(x, weight) if onto is None else F.linear(x, weight) + onto

    def _side_by_side(self, parts: Sequence[Tensor]) -> Tensor:
        return self._norm(torch.stack(list(parts), dim=1).flatten(0, 1)).view(len(parts[0]), -1)


def _in_fp8(weight: Tensor) -> Stored:
    row = 1, weight.shape[1]
    qdata, scale = torch.ops.fp8lora.quantize(weight.detach(), row)
    return Stored(qdata, scale, row)


# The public ops of these stages have their gradients in plain PyTorch, at many times the cost.


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        ctx.rotary = rotary
        ctx.save_for_backward(qkv)
        return rotary.forward(qkv)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor, None]:
        (qkv,), gradients = ctx.saved_tensors, [dq, dk, torch.zeros_like(dk)]
        if ctx.rotary.has_gates:  # Autograd adds their gradient, as it does the values'.
            gradients.append(torch.zeros_like(dq))
        return ctx.rotary.backward(gradients, qkv, Quantization()).value.view_as(qkv), None


class _GatedHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attended: Tensor, gates: Tensor) -> Tensor:
        ctx.save_for_backward(attended, gates)
        return OutputGate().forward(attended, gates, Quantization()).value

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return OutputGate().backward(dy, *ctx.saved_tensors)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return stages.swiglu(gate_up, Quantization()).value

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        return stages.swiglu_backward(dy, gate_up, Quantization()).value
