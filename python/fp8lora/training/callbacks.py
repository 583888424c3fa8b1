"""Calls transformers' `TrainerCallback`s from our loop."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from fp8lora.training.world import World

logger = logging.getLogger(__name__)

_REQUESTS = ("should_training_stop", "should_save", "should_evaluate", "should_log")


class Callbacks:
    """`args` is the config as the user made it. `context` gives the keywords of every event."""

    def __init__(
        self, args: Any, state: TrainerState, world: World, context: Callable[[], dict[str, Any]]
    ) -> None:
        self.args, self._state, self._world, self._context = args, state, world, context
        self.control = TrainerControl()
        self._callbacks: list[TrainerCallback] = []
        self._has_warned = False

    def add(self, callbacks: Iterable[Any]) -> None:
        for callback in callbacks:
            callback = callback() if isinstance(callback, type) else callback
            if not isinstance(callback, TrainerCallback):
                raise TypeError(f"{callback!r:.60} is not a transformers.TrainerCallback")
            self._callbacks.append(callback)

    def __call__(self, event: str, **details: Any) -> None:
        if not self._callbacks:
            return
        keywords = self._context() | details
        for callback in self._callbacks:
            returned = getattr(callback, event)(self.args, self._state, self.control, **keywords)
            self.control = self.control if returned is None else returned
        if self.control.should_epoch_stop and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "should_epoch_stop has no effect: the step decides which rows come next."
            )

    def agree(self) -> TrainerControl:
        """Makes what a callback asked for on any rank the request of all."""
        mine = [bool(getattr(self.control, name)) for name in _REQUESTS]
        for name, *asked in zip(_REQUESTS, *self._world.gather(mine), strict=True):
            setattr(self.control, name, any(asked))
        return self.control

    def begin_step(self) -> None:
        self.control.should_save = self.control.should_evaluate = self.control.should_log = False
        self("on_step_begin")
