"""Starts a group's environments on one task, so that its rewards can be compared."""

from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

from fp8lora.data.chat.messages import is_parts, text_of
from fp8lora.data.rows import Row, RowWarnings
from fp8lora.user_code.copies import own_copy
from fp8lora.user_code.randomness import generators_kept, generators_position, seed_generators
from fp8lora.user_code.runner import Runner, running_jobs

_TRIES_BESIDE_TOOLS = 3


def reset_alike(
    environments: Sequence[tuple[Any, Runner]], row: Row, seed: int, warn: RowWarnings
) -> list[str]:
    """What each `reset` returned. They run one after another, each from the same seed.

    Other rollouts' tools may be running, and share the generators. If one drew meanwhile, the
    group is reset again, and in the end only after those tools have returned.
    """
    before = [dict(_attributes(environment)) for environment, _ in environments]
    for tries in range(_TRIES_BESIDE_TOOLS + 1):
        tools = running_jobs()
        if tries == _TRIES_BESIDE_TOOLS:
            wait(tools)
        with generators_kept():
            seed_generators(seed)
            undrawn, observations, positions = generators_position(), [], set()
            for environment, runner in environments:
                observations.append(_reset(environment, runner, row, seed))
                positions.add(generators_position())
        if not tools or undrawn in positions or len(positions) == len(set(observations)) == 1:
            break
    after = [_attributes(environment) for environment, _ in environments]
    difference = "what it returns" if len(set(observations)) > 1 else _differing(before, after)
    if difference:
        problem = (
            f"within one group, {type(environments[0][0]).__name__}.reset differs in {difference}. "
            "If that is part of the task, the group's rewards cannot be compared: draw it from the "
            "row, or from the global generator of random, numpy or torch, which is seeded for reset"
        )
        warn(row, problem, kind=type(environments[0][0]))
    return observations


def _reset(environment: Any, runner: Runner, row: Row, seed: int) -> str:
    name, columns = f"{type(environment).__name__}.reset", own_copy(dict(row))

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


def _attributes(environment: Any) -> dict[str, Any]:
    return getattr(environment, "__dict__", {})


def _differing(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> str | None:
    """An attribute of plain data that `reset` set, and not alike: a secret, say."""
    for name in after[0]:
        values = [attributes.get(name) for attributes in after]
        is_set = any(old.get(name) is not new for old, new in zip(before, values, strict=True))
        if is_set and all(map(_is_plain, values)) and len(set(map(repr, values))) > 1:
            return f"self.{name}"
    return None


def _is_plain(value: Any) -> bool:
    value = value.tolist() if hasattr(value, "tolist") else value
    parts = value.values() if isinstance(value, dict) else value
    parts = parts if isinstance(value, list | tuple | dict) else [value]
    return all(isinstance(part, int | float | str) for part in parts)
