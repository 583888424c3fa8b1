"""Which experts a token goes to. No other token of its batch has a say, down to the last bit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..ops.choose import choose, choose_backward
from ..ops.low_rank import narrow_linear
from .sublayer import Aside, Tape


class Choice(NamedTuple):
    low: Tensor | None  # of the router's adapter
    logits: Tensor
    chosen: Tensor  # [tokens, choices]
    weights: Tensor  # the same


@dataclass(frozen=True)
class NarrowLinear:
    """A frozen layer with few outputs, which is not FP8. `index` finds its adapter on the tape."""

    index: int
    weight: Tensor

    def forward(self, x: Tensor, tape: Tape) -> tuple[Tensor, Tensor | None]:
        """The output, and any adapter's `low`. fp32 keeps a small adapter's part in their sum."""
        y, low = narrow_linear(x, self.weight), None
        if adapter := tape.adapters[self.index]:
            low = adapter.down(x)
            y = y.float() + narrow_linear(low, adapter.b)
        return y, low

    def backward(self, dy: Tensor, x: Tensor, low: Tensor | None, dx: Tensor, tape: Tape) -> None:
        """Adds the input's gradient to `dx`."""
        dy = dy.to(x.dtype)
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

    def forward(self, x: Tensor, tape: Tape) -> Choice:
        logits, low = self.linear.forward(x, tape)
        if self.record:
            tape.aside = Aside(logits.float(), self.record)
        return Choice(low, logits, *choose(logits, self.choices, self.is_normalized))

    def backward(
        self, d_weights: Tensor, x: Tensor, choice: Choice, dx: Tensor, tape: Tape
    ) -> None:
        """Adds the input's gradient to `dx`."""
        d_logits = choose_backward(d_weights, *choice[1:], self.is_normalized)
        if tape.aside_gradient is not None:
            d_logits += tape.aside_gradient
        self.linear.backward(d_logits, x, choice.low, dx, tape)
