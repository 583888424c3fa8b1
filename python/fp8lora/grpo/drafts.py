"""A run's side of `speculation="auto"`: the main rank teaches the drafter, and all ranks use it."""

from typing import Any

from fp8lora.rollout.drafting.teacher import Teacher
from fp8lora.training.run.reports import Metrics
from fp8lora.training.world import World


class Drafts:
    def __init__(self, model: Any, temperature: float, world: World) -> None:
        self._model, self._temperature, self._world = model, temperature, world
        self._teacher: Teacher | None = None

    def teacher_for(self, rollout: Any) -> Teacher | None:
        """For the update that begins."""
        if not (self._world.is_main and getattr(rollout, "pace", None)):
            return None
        if self._teacher is None or self._teacher.drafter is not rollout.drafter:
            self._teacher = Teacher(rollout.drafter, self._model, self._temperature)
        self._teacher.earn(*rollout.pace.take_times())
        return self._teacher

    def after_update(self, rollout: Any) -> Metrics:
        """Every rank must call it."""
        pace = getattr(rollout, "pace", None)
        counts = self._world.gather(pace.take_counts() if pace else None)
        if None in counts:
            return {}
        for tensor in rollout.drafter.state_dict().values():
            self._world.copy_from_main_(tensor)
        if not self._world.is_main:
            rollout.drafter.renew_shortlist()
        tokens, steps = map(sum, zip(*counts, strict=True))
        return {"speculation/tokens_per_step": tokens / steps} if steps else {}
