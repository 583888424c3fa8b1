"""Starts a group's environments on one task, so that its rewards can be compared."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np
from torch import Tensor

from fp8lora.data.chat.messages import is_parts, text_of
from fp8lora.data.rows import Row, RowWarnings
from fp8lora.user_code.arguments import accepted, own_copy, seed_if_named
from fp8lora.user_code.randomness import generators_kept, generators_position, seed_generators
from fp8lora.user_code.runner import Runner, running_jobs

_TRIES_BESIDE_TOOLS = 3
_MOST_ITEMS = 1000  # A larger attribute is a data set rather than a task, and slow to compare.


class Resets:
    def __init__(self) -> None:
        self._warn = RowWarnings()
        self._unseeded: set[str] = set()  # What differs within a group even when no tool runs.

    def __call__(self, group: Sequence[tuple[Any, Runner]], row: Row, seed: int) -> list[str]:
        """What each `reset` returned. They run one after another, each from the same seed.

        Other rollouts' tools may be running, and share the generators. If one drew meanwhile, the
        group is reset again, and in the end only after those tools have returned.
        """
        kind = type(group[0][0]).__name__
        before = [_attributes(environment) for environment, _ in group]
        for tries in range(_TRIES_BESIDE_TOOLS + 1):
            if tries == _TRIES_BESIDE_TOOLS:
                wait(running_jobs())
            is_alone, observations, positions = not running_jobs(), [], set()
            with generators_kept():
                seed_generators(seed)
                undrawn = generators_position()
                for environment, runner in group:
                    observations.append(_reset(environment, runner, row, seed))
                    positions.add(generators_position())
            after = [_attributes(environment) for environment, _ in group]
            differences = ["what it returns"] * (len(set(observations)) > 1)
            differences += _differing(before, after)
            is_alike = len(positions) == 1 and self._unseeded.issuperset(differences)
            if is_alone or is_alike or undrawn in positions:
                break
        self._unseeded.update(differences)
        if differences:
            problem = (
                f"within one group, {kind}.reset differs in {differences[0]}. If that is part of "
                "the task, the group's rewards cannot be compared. Make it anew from the row, "
                "from reset's seed, or from the global generator of random, numpy or torch"
            )
            self._warn(row, problem, kind=kind)
        return observations


def _reset(environment: Any, runner: Runner, row: Row, seed: int) -> str:
    name, columns = f"{type(environment).__name__}.reset", own_copy(dict(row))
    columns = accepted(environment.reset, seed_if_named(environment.reset, seed) | columns)

    def seeded() -> Any:
        seed_generators(seed)  # On its own thread, which leaves others the least time to draw.
        return environment.reset(**columns)

    try:
        observation = runner.start(name, seeded).wait()
    except Exception as error:
        problem = f"{name}, given {list(row)}, raised {type(error).__name__}: {error}"
        raise row.error(problem) from error
    if not isinstance(observation, str | list | None):
        raise row.error(f"{name} must return text or None, not {observation!r:.60}")
    try:
        is_text = is_parts(observation) or all(isinstance(part, str) for part in observation or ())
        return text_of(observation or "") if is_text else str(observation)
    except ValueError as error:
        raise row.error(f"what {name} returned {error}") from None


def _attributes(environment: Any) -> dict[str, tuple[Any, str]]:
    """Those of plain data, each with its text, which shows a change that is made in place."""
    attributes = dict(getattr(environment, "__dict__", {}))
    return {name: (value, repr(value)) for name, value in attributes.items() if _is_plain(value)}


def _differing(before: Sequence[Mapping], after: Sequence[Mapping]) -> Iterator[str]:
    """The attributes that `reset` set, and not alike: a secret, say."""
    for name in (name for name in after[0] if all(name in each for each in after)):
        is_set = any(
            name not in old or old[name][0] is not new[name][0] or old[name][1] != new[name][1]
            for old, new in zip(before, after, strict=True)
        )
        if is_set and len({each[name][1] for each in after}) > 1:
            yield f"self.{name}"


def _is_plain(value: Any, depth: int = 2) -> bool:
    if depth and isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return len(parts) <= _MOST_ITEMS and all(_is_plain(part, depth - 1) for part in parts)
    return isinstance(value, int | float | str | np.generic | np.ndarray | Tensor | None)
