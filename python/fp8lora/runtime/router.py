"""Which experts a token goes to. No other token of its batch has a say, down to the last bit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..ops.choose import choose, choose_backward
from ..ops.gemm import RANK_MULTIPLE
from ..ops.low_rank import to_ranks
from .sublayer import Aside, Tape


class _Low(NamedTuple):
    low: Tensor | None


class _Choice(NamedTuple):
    logits: Tensor
    chosen: Tensor
    weights: Tensor


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. cuBLAS would round it by the size of the batch."""
    if padding := -len(weight) % RANK_MULTIPLE:
        return to_ranks(x, F.pad(weight, (0, 0, 0, padding)).t())[:, :-padding]
    return to_ranks(x, weight.t())


@dataclass(frozen=True)
class NarrowLinear:
    """A frozen layer with few outputs, which is not FP8. `index` finds its adapter on the tape."""

    index: int
    weight: Tensor

    def forward(self, x: Tensor, tape: Tape) -> Tensor:
        """With an adapter it is in fp32, where a small one's part is not rounded away."""
        y, low = _product(x, self.weight), None
        if adapter := tape.adapters[self.index]:
            low = adapter.down(x)
            y = y.float() + _product(low, adapter.b)
        tape.save(_Low(low))
        return y

    def backward(self, dy: Tensor, x: Tensor, dx: Tensor, tape: Tape) -> None:
        """Adds the input's gradient to `dx`."""
        (low,), dy = tape.take(_Low), dy.to(x.dtype)
        dx.addmm_(dy, self.weight)
        if adapter := tape.adapters[self.index]:
            found = tape.gradients[self.index] = adapter.gradients(dy, x, low)
            if adapter.dropout:
                adapter.dropout.add_x_gradient(dx, found.low, adapter.a.t())
            else:
                dx.addmm_(found.low, adapter.a)


@dataclass(frozen=True)
class Router:
    """A token's experts are those with the largest logits, and their weights are a softmax."""

    linear: NarrowLinear
    choices: int
    is_normalized: bool  # then the softmax is over the chosen alone
    record: Callable[[Tensor], None] | None  # is given the logits, for the balancing loss

    def forward(self, x: Tensor, tape: Tape) -> tuple[Tensor, Tensor]:
        """The experts and their weights, each `[tokens, choices]`."""
        logits = self.linear.forward(x, tape)
        if self.record:
            tape.aside = Aside(logits.float(), self.record)
        chosen, weights = choose(logits, self.choices, self.is_normalized)
        tape.save(_Choice(logits, chosen, weights))
        return chosen, weights

    def backward(self, d_weights: Tensor, x: Tensor, dx: Tensor, tape: Tape) -> None:
        """Adds the input's gradient to `dx`."""
        d_logits = choose_backward(d_weights, *tape.take(_Choice), self.is_normalized)
        if tape.aside_gradient is not None:
            d_logits += tape.aside_gradient
        self.linear.backward(d_logits, x, dx, tape)
