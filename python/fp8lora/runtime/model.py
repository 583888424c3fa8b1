"""A whole model on its layers' plans, for a sampler that keeps the past itself.

For the trainer, transformers' decoder goes from layer to layer, since hooks, sharding and other
libraries' trainers depend on that. Each of its layers then runs the same `Plan.forward`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.ops.projection import Adapter
from fp8lora.runtime.context import SamplerContext
from fp8lora.runtime.feed_forward.layer_inputs import LayerInputs
from fp8lora.runtime.parts import Norm
from fp8lora.runtime.plan import Plan
from fp8lora.runtime.scoring.head import logits_of
from fp8lora.runtime.streams import LastGate
from fp8lora.runtime.sublayer import Stream, Tape, total


class Angles(NamedTuple):
    """What one kind of layer makes of a position."""

    table: Tensor  # [2, positions, dim]: cosines and sines
    query_scale: Callable[[Tensor], Tensor | None]

    def at(self, positions: Tensor) -> tuple[Tensor | None, ...]:
        return *self.table.index_select(1, positions).split(1), self.query_scale(positions[None])


class Layer(NamedTuple):
    plan: Plan
    adapters: list[Adapter | None]  # for each of the plan's `gemms`
    kind: str | None  # which `Angles` it takes


@dataclass(frozen=True)
class Model:
    embeddings: nn.Module
    embedding_multiplier: float
    layer_inputs: LayerInputs | None
    input_adapters: list[Adapter | None]  # for the `gemms` of `layer_inputs`
    angles: dict[str | None, Angles]
    layers: Sequence[Layer]
    signals: Tensor  # holds those of the layers' adapters
    final_norm: Norm
    head: Tensor
    last_gate: LastGate | None  # If there are gated streams. `final_norm` is then a part of it.
    gate_adapters: list[Adapter | None]  # for its `gemms`

    def embed(self, token_ids: Tensor) -> Tensor:
        embedded = self.embeddings.forward(token_ids)
        return embedded if self.embedding_multiplier == 1 else embedded * self.embedding_multiplier

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        past_of: Callable[[int], Any],
        outputs: dict[int, Any] | None = None,
    ) -> Tensor:
        """`[tokens]` in, `[tokens, hidden]` out. `past_of` is given a layer's index, and each
        index in `outputs` gets that layer's."""
        self.signals.zero_()
        tables = {kind: angles.at(positions) for kind, angles in self.angles.items()}
        embedded = self.embed(token_ids)
        inputs = self._inputs_of_layers(token_ids, embedded)
        gate = self.last_gate
        stream: Stream = embedded.repeat(1, gate.number) if gate else embedded
        del embedded
        for index, (plan, adapters, kind) in enumerate(self.layers):
            tape, angles = Tape(adapters, saves=False), self.angles[kind].table
            context = SamplerContext(tape, tables[kind], past_of(index), inputs[index], angles)
            stream = plan.forward(stream, context)
            if outputs and index in outputs:
                stream = outputs[index] = total(stream)
        if gate:
            context = SamplerContext(Tape(self.gate_adapters, saves=False))
            return gate.forward(total(stream), context)
        return self.final_norm.after(stream, Quantization())[1].value

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Before any scaling or cap."""
        return logits_of(hidden_states, self.head)

    def _inputs_of_layers(self, token_ids: Tensor, embedded: Tensor) -> Sequence[Tensor | None]:
        if self.layer_inputs is None:
            return [None] * len(self.layers)
        context = SamplerContext(Tape(self.input_adapters, saves=False))
        looked_up = self.layer_inputs.look_up(token_ids)
        return self.layer_inputs.forward(embedded, looked_up, context).unbind(1)
