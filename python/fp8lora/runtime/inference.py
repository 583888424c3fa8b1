"""A whole model's forward on its layers' plans, for a sampler that keeps its own keys and values.

Each step is the trainer's own kernel on the trainer's own tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..ops.projection import Adapter
from ..ops.quantize import Quantization
from ..ops.stages import Rotary
from .head import logits_of
from .parts import Norm
from .plan import Plan
from .sublayer import Tape

# From a layer's index and its `qkv [1, tokens, heads, dim]`, to `[tokens, query heads * dim]`.
Attend = Callable[[int, Tensor, Rotary], Tensor]


@dataclass(frozen=True)
class Inference:
    embeddings: Tensor
    rotary_tables: Tensor  # [2, positions, dim]: cosines and sines
    plans: Sequence[Plan]
    adapters: Sequence[list[Adapter | None]]  # each plan's
    signals: Tensor  # holds those of the adapters
    final_norm: Norm
    head: Tensor

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.embeddings)

    def hidden_states(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        self.signals.zero_()
        cos, sin = self.rotary_tables.index_select(1, positions).split(1)
        stream = self.embed(token_ids)
        branch: Any = None
        for index, (plan, adapters) in enumerate(zip(self.plans, self.adapters, strict=True)):
            tape, entry = Tape(adapters, saves=False), plan.before_attention
            if branch is None:
                normed = entry.norm.forward(stream, entry.qkv.input_quantization)
            else:  # the sum is rounded, as it is between the trainer's layers
                stream, normed = entry.norm.after(branch, entry.qkv.input_quantization)
            branch = attend(index, entry.heads(normed, cos, tape), entry.rotary(cos, sin)), stream
            for sublayer in plan.after_attention:
                branch = sublayer.forward(branch, tape)
        return self.final_norm.after(branch, Quantization())[1].value

    def logits(self, hidden_states: Tensor) -> Tensor:
        return logits_of(hidden_states, self.head)
