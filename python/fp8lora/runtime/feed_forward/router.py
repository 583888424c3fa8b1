"""Which experts a token goes to. No other token of its batch has a say, down to the last bit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fp8lora.ops.experts.choose import choose, choose_backward
from fp8lora.runtime.parts import NarrowLinear
from fp8lora.runtime.sublayer import Aside, Tape


class Choice(NamedTuple):
    low: Tensor | None  # of the router's adapter
    logits: Tensor
    chosen: Tensor  # [tokens, choices]
    weights: Tensor  # the same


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
