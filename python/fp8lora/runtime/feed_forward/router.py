"""Which experts a token goes to. No other token of its batch has a say, down to the last bit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fp8lora.ops.experts.choose import choose, choose_backward
from fp8lora.parallel.ranks import Ranks
from fp8lora.runtime.parts import NarrowLinear, Norm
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
    norm: Norm | None = None  # with which it reads the stream, and not the experts' input
    logit_scale: float = 1.0
    expert_scales: Tensor | None = None  # of the weights
    ranks: Ranks | None = None  # which add up their gradients, though the balancing loss's is whole

    def forward(self, x: Tensor, tape: Tape) -> Choice:
        logits, low = self.linear.forward(x, tape, in_fp32=True)
        if self.logit_scale != 1:
            logits = logits.float() * self.logit_scale
        if self.record:
            tape.aside = Aside(logits.float(), self.record)
        return Choice(low, logits, *choose(logits, self.choices, self.is_normalized))

    def scaled(self, weights: Tensor, choice: Choice) -> Tensor:
        """The weights that the experts get, or the gradient of those that were chosen."""
        scales = self.expert_scales
        return weights if scales is None else weights * scales[choice.chosen]

    def backward(
        self, d_weights: Tensor, x: Tensor, choice: Choice, dx: Tensor, tape: Tape
    ) -> None:
        """Adds the input's gradient to `dx`."""
        d_logits = choose_backward(self.scaled(d_weights, choice), *choice[1:], self.is_normalized)
        if tape.aside_gradient is not None and (self.ranks is None or self.ranks.is_first):
            d_logits += tape.aside_gradient
        if self.logit_scale != 1:
            d_logits *= self.logit_scale
        self.linear.backward(d_logits, x, choice.low, dx, tape)
