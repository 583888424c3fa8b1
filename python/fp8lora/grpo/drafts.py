"""A run's side of `speculation="auto"`: the main rank teaches the drafter, and all ranks use it."""

import logging
from typing import Any

from fp8lora.grpo.config import GRPOConfig
from fp8lora.rollout.drafting.pace import Pace
from fp8lora.rollout.drafting.store import expect_lessons
from fp8lora.rollout.drafting.teacher import Teacher
from fp8lora.rollout.vllm.engine.limits import asks_for_drafts
from fp8lora.training.run.reports import Metrics
from fp8lora.training.world import World

logger = logging.getLogger(__name__)

# Tokens that a rank may sample. In a shorter run, a new drafter would not repay its start.
LONG_RUN = 2_000_000


class Drafts:
    def __init__(self, model: Any, args: GRPOConfig, world: World) -> None:
        self._model, self._args, self._world = model, args, world
        self._teacher: Teacher | None = None

    def plan(self, steps: int, new_tokens: int, given_rollout: Any) -> None:
        """Before the sampler starts."""
        args = self._args
        most_tokens = steps // args.num_iterations * args.sequences_per_rank * new_tokens
        if given_rollout is None:
            if args.speculation == "auto" and most_tokens >= LONG_RUN:
                expect_lessons(self._model)
        elif asks_for_drafts(args.speculation) and not self._pace_of(given_rollout):
            logger.warning("speculation='auto' has no effect: that rollout makes no drafts.")

    def teacher_for(self, rollout: Any) -> Teacher | None:
        """For the update that begins."""
        if not (self._world.is_main and (pace := self._pace_of(rollout))):
            return None
        if self._teacher is None or self._teacher.drafter is not rollout.drafter:
            self._teacher = Teacher(rollout.drafter, self._model, self._args.temperature)
        self._teacher.budget.earn(pace.take_report(), rollout.drafter.learned_tokens)
        return self._teacher

    def after_update(self, rollout: Any) -> Metrics:
        """Every rank must call it."""
        pace, seconds = self._pace_of(rollout), 0.0
        if self._teacher:
            seconds, self._teacher.budget.spent = self._teacher.budget.spent, 0.0
        found: list[Any] = self._world.gather((*pace.take_counts(), seconds) if pace else None)
        if None in found:
            return {}
        drafter, (tokens, steps, seconds) = rollout.drafter, map(sum, zip(*found, strict=True))
        if seconds:
            for tensor in drafter.state_dict().values():
                self._world.copy_from_main_(tensor)
            if not self._world.is_main:
                drafter.refresh()
        metrics = {"learned_tokens": drafter.learned_tokens, "lesson_seconds": seconds}
        if steps:
            metrics["tokens_per_step"] = tokens / steps
        return {f"speculation/{name}": value for name, value in metrics.items()}

    def _pace_of(self, rollout: Any) -> Pace | None:
        pace = getattr(rollout, "pace", None)
        return pace if self._args.speculation == "auto" and isinstance(pace, Pace) else None
