"""AdamW on fp32 copies of the trainable weights, with its schedule."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from fp8lora.training.config import TrainingConfig
from fp8lora.training.sharding import is_sharded, shard_like, whole
from fp8lora.training.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")


def state_bytes(weights: Iterable[Tensor]) -> int:
    """Of the moments, and of the fp32 copies."""
    return sum(4 * w.numel() * (len(_MOMENTS) + (w.dtype != torch.float32)) for w in weights)


def gradient_bytes(weights: Iterable[Tensor]) -> int:
    """As `step` takes them."""
    return sum(4 * weight.numel() for weight in weights)


class Optimizer:
    """Each rank's gradient is its part of a sum: losses are divided by totals over all ranks."""

    def __init__(
        self, weights: Mapping[str, nn.Parameter], args: TrainingConfig, world: World, steps: int
    ) -> None:
        self._weights, self._args, self._world = dict(weights), args, world
        self.is_half_applied = False  # True after a `step` that failed partway.
        self.is_sharded = any(map(is_sharded, weights.values()))
        if not self.is_sharded:
            for weight in weights.values():
                world.copy_from_main_(weight.detach())
        # In bf16, most updates are below half a step of the weight and would round away.
        self._masters: dict[str, Tensor] = {
            name: weight if weight.dtype == torch.float32 else weight.detach().float()
            for name, weight in weights.items()
        }
        self._copied = [name for name in weights if self._masters[name] is not weights[name]]
        masters = list(self._masters.values())
        groups = [
            {"params": [m for m in masters if m.ndim > 1], "weight_decay": args.weight_decay},
            {"params": [m for m in masters if m.ndim <= 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            fused=True if masters[0].is_cuda and not self.is_sharded else None,
        )
        self.schedule_from(0, steps)

    def schedule_from(self, done: int, total: int) -> None:
        """Sets the rate for the step after `done`. Callbacks may change it, as in transformers."""
        self.scheduler = self._args.scheduler(self.adamw, done=done, total=total)

    def zero_grad(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def reduce_gradients(self) -> None:
        """Leaves the whole step's gradient on every rank."""
        for name, weight in self._weights.items():
            # A skipped pass has a gradient of zero, which is not the same to AdamW as none.
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = None
            self._masters[name].grad = gradient.float()
        if self._world.size > 1 and not self.is_sharded:
            gradients = [m.grad for m in self._masters.values() if m.grad is not None]
            total = self._world.sum_(torch.cat([gradient.flatten() for gradient in gradients]))
            parts = total.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(
                gradients, [p.view_as(g) for p, g in zip(parts, gradients, strict=True)]
            )

    @torch.no_grad()
    def clip_gradients(self) -> float:
        """Readies them for `step`, and returns their norm before clipping, if that is finite."""
        self.reduce_gradients()
        limit = self._args.max_grad_norm or math.inf
        norm = whole(nn.utils.clip_grad_norm_(self._masters.values(), limit)).item()
        if not math.isfinite(norm):
            raise FloatingPointError(
                f"the gradient's norm is {norm}, so the step was not taken. Try a lower "
                "learning_rate, or activations='bf16' and backward='exact' to rule out FP8"
            )
        return norm

    @torch.no_grad()
    def step(self) -> float:
        """Returns the learning rate that it used."""
        self.is_half_applied = True
        self.adamw.step()
        self._copy_to_model()
        self.is_half_applied = False
        return float(self.adamw.param_groups[0]["lr"])

    def advance(self) -> None:
        """Follows `step`: drops its gradients, and sets the next one's rate."""
        self.adamw.zero_grad()
        self.scheduler.step()

    def state(self) -> dict[str, Tensor]:
        """Whole tensors on the CPU. Under FSDP, every rank must call it."""
        tensors = {}
        for name, master in self._masters.items():
            tensors[f"weight/{name}"] = whole(master.detach()).cpu()
            for moment in _MOMENTS:
                tensors[f"{moment}/{name}"] = whole(self.adamw.state[master][moment]).cpu()
        return tensors

    def state_shapes(self) -> dict[str, torch.Size]:
        kinds = ("weight", *_MOMENTS)
        return {f"{kind}/{name}": m.shape for name, m in self._masters.items() for kind in kinds}

    @torch.no_grad()
    def load_state(self, tensors: Mapping[str, Tensor], steps: int) -> None:
        fused = self.adamw.defaults["fused"]
        for name, master in self._masters.items():
            master.copy_(shard_like(master, tensors[f"weight/{name}"]))
            self.adamw.state[master] = {
                "step": torch.tensor(float(steps), device=master.device if fused else "cpu"),
                **{moment: shard_like(master, tensors[f"{moment}/{name}"]) for moment in _MOMENTS},
            }
        self._copy_to_model()
        self.is_half_applied = False

    def _copy_to_model(self) -> None:
        for name in self._copied:
            self._weights[name].copy_(self._masters[name])
