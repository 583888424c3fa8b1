"""What the mixers keep of a prompt that is computed in one pass, and continued in others."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

KeysAndValues = tuple[Tensor, Tensor]  # each [tokens, heads, dim]


class Prefix:
    """Its own forward comes first, then both directions of each other pass, then its own backward.

    Autograd does not join those passes. This carries the gradients between them, layer by layer:
    by hand for attention's keys and values, and under autograd for a recurrent layer's states.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self._heads: dict[Hashable, KeysAndValues] = {}
        self._gradients: dict[Hashable, KeysAndValues] = {}
        self.states: dict[Hashable, Tensor] = {}  # leaves, in which the gradients add up

    def keep(self, layer: Hashable, k: Tensor, v: Tensor) -> None:
        if layer not in self._heads:  # or this is a replay
            self._heads[layer] = k.detach().contiguous(), v.detach().contiguous()

    def followed_by(self, layer: Hashable, k: Tensor, v: Tensor) -> KeysAndValues:
        own_k, own_v = self._heads[layer]
        return torch.cat([own_k, k]), torch.cat([own_v, v])

    def take_gradients(self, layer: Hashable, dk: Tensor, dv: Tensor) -> KeysAndValues:
        """Of what `followed_by` returned: keeps its own rows, and returns the others."""
        own_dk, own_dv = self._gradients.get(layer, (0, 0))
        self._gradients[layer] = dk[: self.length] + own_dk, dv[: self.length] + own_dv
        return dk[self.length :], dv[self.length :]

    def give_gradients(self, layer: Hashable, dk: Tensor, dv: Tensor) -> KeysAndValues:
        """Adds what the other passes found to the gradients from its own."""
        del self._heads[layer]
        own_dk, own_dv = self._gradients.pop(layer, (0, 0))
        return dk + own_dk, dv + own_dv

    def keep_state(self, layer: Hashable, state: Tensor, result: Tensor) -> Tensor:
        """Returns `result`, whose backward then gives `state` what the other passes found."""
        if layer not in self.states:  # or this is a replay
            self.states[layer] = state.detach().clone().requires_grad_(state.is_floating_point())
        return _WithGradient.apply(lambda: self.states.pop(layer).grad, state, result)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, d_state: Callable[[], Any], state: Tensor, result: Tensor) -> Tensor:
        ctx.d_state = d_state
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.d_state(), d_result
