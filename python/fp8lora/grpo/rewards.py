"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import inspect
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch import nn

from fp8lora.data.rows import Row

RewardFunc = Callable[..., Any]

_NOT_FROM_COLUMNS = ("prompt", "completion", "completion_ids")


class RewardError(ValueError):
    """A reward function raised, or returned something other than one number a completion."""


@dataclass
class Rewards:
    """NaN stands for no reward."""

    total: list[float] = field(default_factory=list)
    by_function: dict[str, list[float]] = field(default_factory=dict)
    logged_metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    logged_columns: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))


class RewardFunctions:
    def __init__(
        self, functions: RewardFunc | Sequence[RewardFunc], weights: list[float] | None
    ) -> None:
        functions = list(functions) if isinstance(functions, list | tuple) else [functions]  # type: ignore[list-item]
        if not functions:
            raise ValueError("reward_funcs is empty")
        for function in functions:
            if not callable(function) or isinstance(function, nn.Module):
                raise TypeError(
                    f"a reward must be a function, not a {type(function).__name__}. Call a reward "
                    "model from inside one"
                )
        self._weights = [1.0] * len(functions) if weights is None else weights
        if len(self._weights) != len(functions) or not all(map(math.isfinite, self._weights)):
            raise ValueError(
                f"reward_weights must be {len(functions)} finite numbers, one for each reward "
                f"function, not {weights}"
            )
        self._functions = dict(zip(_distinct_names(functions), functions, strict=True))

    def __call__(
        self, rows: list[Row], completions: list[Any], ids: list[list[int]], trainer_state: Any
    ) -> Rewards:
        """`rows` has an entry for each completion."""
        rewards = Rewards()
        columns = dict.fromkeys(key for row in rows for key in row if key not in _NOT_FROM_COLUMNS)
        arguments = {column: [row.get(column) for row in rows] for column in columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": completions,
            "completion_ids": ids,
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: rewards.logged_metrics[name].append(float(value)),
            "log_extra": lambda name, values: rewards.logged_columns[name].extend(values),
        }
        # Every async function starts before any is awaited, so that they overlap.
        pending = {name: _start(name, f, arguments, rows) for name, f in self._functions.items()}
        for name, result in pending.items():
            rewards.by_function[name] = _numbers(name, result(), rows)
        for values in zip(*rewards.by_function.values(), strict=True):
            terms = [w * v for w, v in zip(self._weights, values, strict=True) if not math.isnan(v)]
            rewards.total.append(math.fsum(terms) if terms else math.nan)
        return rewards


def _start(
    name: str, function: RewardFunc, arguments: dict[str, Any], rows: list[Row]
) -> Callable[[], Any]:
    """Calls `function`, and returns a function that waits for its result."""

    def explained(call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            origins = list(dict.fromkeys(row.origin for row in rows))
            raise RewardError(
                f"the reward function {name} raised {type(error).__name__}: {error}\n"
                f"It was given the keywords {list(arguments)}, for the rows "
                f"{'; '.join(origins[:8])}{'; ...' if origins[8:] else ''}"
            ) from error

    result = explained(partial(function, **_accepted(function, arguments)))
    if inspect.iscoroutine(result):
        return partial(explained, asyncio.run_coroutine_threadsafe(result, _event_loop()).result)
    return lambda: result


def _accepted(function: RewardFunc, arguments: dict[str, Any]) -> dict[str, Any]:
    """Everything for a function with `**kwargs`; otherwise only what it names."""
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop, since clients bind to it. It has a thread, since notebooks run their own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fp8lora-rewards", daemon=True).start()
    return loop


def _numbers(name: str, result: Any, rows: list[Row]) -> list[float]:
    if hasattr(result, "tolist"):
        result = result.tolist()
    if isinstance(result, str | Mapping) or not isinstance(result, Iterable):
        raise RewardError(f"the reward function {name} returned {result!r:.60}, not a list")
    values = list(result)
    if len(values) != len(rows):
        raise RewardError(
            f"the reward function {name} returned {len(values)} rewards for {len(rows)} completions"
        )
    for value, row in zip(values, rows, strict=True):
        if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
            raise RewardError(
                f"the reward function {name} returned {value!r:.60} for {row.origin}. "
                "A reward is a finite number, or None for no reward"
            )
    return [math.nan if value is None else float(value) for value in values]


def _distinct_names(functions: Iterable[RewardFunc]) -> list[str]:
    names, seen = [], Counter[str]()
    for function in functions:
        inner = function.func if isinstance(function, partial) else function
        name = getattr(inner, "__name__", type(inner).__name__)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return names
