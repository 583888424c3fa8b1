"""A whole model's forward on its layers' plans, for a sampler that keeps its own keys and values.

Each step is the trainer's own kernel on the trainer's own tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.ops.projection import Adapter
from fp8lora.runtime.parts import Norm
from fp8lora.runtime.plan import AttentionPlan
from fp8lora.runtime.scoring.head import logits_of
from fp8lora.runtime.sublayer import Tape

# From a layer's index and its `qkv [1, tokens, heads, dim]`, to `[tokens, query heads * dim]`.
Attend = Callable[[int, Tensor, Rotary], Tensor]


@dataclass(frozen=True)
class Inference:
    embeddings: nn.Module
    embedding_multiplier: float
    rotary_tables: Tensor  # [2, positions, dim]: cosines and sines
    plans: Sequence[AttentionPlan]
    adapters: Sequence[list[Adapter | None]]  # each plan's
    signals: Tensor  # holds those of the adapters
    final_norm: Norm
    head: Tensor
    logit_divisor: float  # which `logits` leaves to its caller

    def embed(self, token_ids: Tensor) -> Tensor:
        embedded = self.embeddings.forward(token_ids)
        return embedded if self.embedding_multiplier == 1 else embedded * self.embedding_multiplier

    def hidden_states(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        self.signals.zero_()
        cos, sin = self.rotary_tables.index_select(1, positions).split(1)
        query_scale = self.plans[0].scale_of_queries(positions[None])
        stream = self.embed(token_ids)
        branch: Any = None
        for index, (plan, adapters) in enumerate(zip(self.plans, self.adapters, strict=True)):
            tape, entry = Tape(adapters, saves=False), plan.entry
            if branch is None:
                normed = entry.norm.forward(stream, entry.qkv.input_quantization)
            else:  # the sum is rounded, as it is between the trainer's layers
                stream, normed = entry.norm.after(branch, entry.qkv.input_quantization)
            rotary = entry.rotary(cos, sin, query_scale)
            branch = attend(index, entry.heads(normed, rotary, tape), rotary), stream
            for sublayer in plan.after.sublayers:
                branch = sublayer.forward(branch, tape)
        return self.final_norm.after(branch, Quantization())[1].value

    def logits(self, hidden_states: Tensor) -> Tensor:
        return logits_of(hidden_states, self.head)
