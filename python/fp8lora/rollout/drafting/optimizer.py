"""Muon for the drafter's matrices, with steps that may be too fine for their dtype."""

import torch
from torch import Tensor

from fp8lora.rollout.drafting.drafter import Drafter

# A step's spectral norm. A matrix's own is about 1 at any width, so these suit any model.
_FIRST_RATE, _LAST_RATE, _INHERITED_RATE = 0.033, 0.005, 0.003
_EARLY_TOKENS = 3000  # After these, the rate falls as the fourth root of the tokens.
_REMEMBERED = 0.12  # A gradient counts for the steps that move a matrix this far.


class Optimizer:
    """Muon steps a remainder for each weight, which passes on what the weight can hold."""

    def __init__(self, drafter: Drafter) -> None:
        self._weights = dict(drafter.named_parameters())
        self._inherited = drafter.inherited
        self._remainders: dict[str, Tensor] = {
            name: torch.zeros_like(weight) for name, weight in self._weights.items()
        }
        groups = [{"params": [own]} for own in self._remainders.values()]
        self._muon = torch.optim.Muon(groups, weight_decay=0.0)

    @torch.no_grad()
    def step(self, learned_tokens: int) -> None:
        """It takes the weights' gradients away."""
        rate = max(_LAST_RATE, _FIRST_RATE * (1 + learned_tokens / _EARLY_TOKENS) ** -0.25)
        for (name, weight), group in zip(
            self._weights.items(), self._muon.param_groups, strict=True
        ):
            assert weight.grad is not None
            # A policy that has diverged must not spoil it.
            self._remainders[name].grad, weight.grad = weight.grad.nan_to_num_(0, 0, 0), None
            group["lr"] = _INHERITED_RATE if name in self._inherited else rate
            group["momentum"] = 1 - max(group["lr"], _LAST_RATE) / _REMEMBERED
        self._muon.step()
        self._muon.zero_grad()
        for weight, remainder in zip(
            self._weights.values(), self._remainders.values(), strict=True
        ):
            before = weight.clone()
            remainder.add_(before.sub_(weight.add_(remainder)))
