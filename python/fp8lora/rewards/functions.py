"""Calls reward functions as TRL does, and checks what they return."""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fp8lora.data.rows import Row
from fp8lora.rewards.classifier import RewardModel
from fp8lora.rewards.identity import digest
from fp8lora.rewards.logs import RewardLog
from fp8lora.rewards.verifiers import accuracy, check_answers
from fp8lora.user_code.arguments import accepted, own_copy
from fp8lora.user_code.runner import Job, Overdue, Reminder, Runner

RewardFunc = Callable[..., Any]

_NOT_FROM_COLUMNS = ("prompt", "completion", "completion_ids")


class RewardError(ValueError):
    """A reward function raised, timed out, or returned anything but one number a completion."""


@dataclass
class Rewards:
    """NaN stands for no reward."""

    total: list[float] = field(default_factory=list)
    by_function: dict[str, list[float]] = field(default_factory=dict)
    logged_metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    logged_columns: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))


class RewardFunctions:
    def __init__(
        self,
        functions: RewardFunc | Sequence[RewardFunc],
        weights: list[float] | None,
        timeout: float | None = None,
        of_environments: Sequence[RewardFunc] = (),
        *,
        has_agent: bool = False,
        has_thread: bool = False,
    ) -> None:
        """Those `of_environments`, and an agent's, have a weight of 1."""
        functions, own = as_list(functions), [*of_environments, *[agent] * has_agent]
        if not (functions or own):
            raise ValueError("reward_funcs is empty, and no environment has a get_reward method")
        for function in functions:
            if not callable(function):
                raise TypeError(f"a reward must be a function, not a {type(function).__name__}")
        self._weights = [1.0] * len(functions) if weights is None else weights
        if len(self._weights) != len(functions) or not all(map(math.isfinite, self._weights)):
            raise ValueError(
                f"reward_weights must be {len(functions)} finite numbers, one for each reward "
                f"function, not {weights}"
            )
        functions = [*functions, *own]
        self._weights = [*self._weights, *[1.0] * len(own)]
        self._functions = dict(zip(_distinct_names(functions), functions, strict=True))
        self._timeout, self._log = timeout, RewardLog()
        reminder = Reminder("reward_timeout sets when the run gives up on it")
        self._runner = Runner(has_thread=has_thread, reminder=reminder)
        weakref.finalize(self, self._runner.stop)

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    @property
    def identity(self) -> list[str]:
        """What a resumed run compares."""
        return [f"{name} {digest(function)}" for name, function in self._functions.items()]

    def check(self, rows: list[Row]) -> None:
        """Refuses, before any step, the rows that a built-in function cannot judge."""
        if any(_unwrapped(function) is accuracy for function in self._functions.values()):
            check_answers(rows)

    def scoring(
        self,
        rows: list[Row],
        completions: list[Any],
        ids: list[list[int]],
        trainer_state: Any,
        still_thinking: list[bool] | None = None,
        environments: list[Any] | None = None,
        of_agents: list[Any] | None = None,
    ) -> Generator[Job, Any, Rewards]:
        """A script for `rollout.driver`. `rows` has an entry for each completion."""
        rewards = Rewards()
        columns = dict.fromkeys(key for row in rows for key in row if key not in _NOT_FROM_COLUMNS)
        arguments = {column: [row.get(column) for row in rows] for column in columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": completions,
            "completion_ids": ids,
            "still_thinking": still_thinking or [False] * len(rows),
            "trainer_state": trainer_state,
            "log_metric": partial(self._log.metric, rewards.logged_metrics),
            "log_extra": partial(self._log.extra, rewards.logged_columns),
        }
        if environments:
            arguments["environments"] = environments
        with ExitStack() as stack:
            jobs = {}
            # Every async function starts before any is awaited, so that they overlap.
            for name, function in self._functions.items():
                own = {"returned": of_agents} if function is agent else arguments
                call = partial(_call, function, own)
                job = self._runner.start(f"The reward function {name}", call, self._timeout)
                jobs[name] = job
                stack.callback(job.abandon)
                if job.done() and job.exception():
                    self._result(name, job, list(arguments), rows)
            for name, job in jobs.items():
                yield job
                values = self._result(name, job, list(arguments), rows)
                rewards.by_function[name] = _numbers(name, values, rows)
        for values in zip(*rewards.by_function.values(), strict=True):
            terms = [w * v for w, v in zip(self._weights, values, strict=True) if not math.isnan(v)]
            rewards.total.append(math.fsum(terms) if terms else math.nan)
        return rewards

    def _result(self, name: str, job: Job, keywords: list[str], rows: list[Row]) -> Any:
        """With the function's name on whatever went wrong."""
        try:
            return job.result()
        except Exception as error:
            problem = f"raised {type(error).__name__}: {error}"
            if isinstance(error, Overdue):
                problem = f"gave no result within reward_timeout = {self._timeout:g} s"
            origins = list(dict.fromkeys(row.origin for row in rows))
            raise RewardError(
                f"the reward function {name} {problem}\n"
                f"It was given the keywords {keywords}, for the rows "
                f"{'; '.join(origins[:8])}{'; ...' if origins[8:] else ''}"
            ) from error


def agent(returned: list[Any]) -> list[Any]:
    """The reward that each rollout's agent gave itself."""
    return returned


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def with_reward_models(
    rewards: Any, tokenizers: Any, device: torch.device, template_kwargs: dict[str, Any] | None
) -> list[RewardFunc]:
    """A function for each of `rewards`, which may be models or their names."""
    rewards = as_list(rewards)
    tokenizers = as_list(tokenizers) or [None] * len(rewards)
    if len(tokenizers) != len(rewards):
        raise ValueError(
            f"reward_processing_classes must have an entry for each of the {len(rewards)} rewards, "
            f"None for a function, and has {len(tokenizers)}"
        )
    return [
        RewardModel(reward, tokenizer, device, template_kwargs)
        if isinstance(reward, str | nn.Module)
        else reward
        for reward, tokenizer in zip(rewards, tokenizers, strict=True)
    ]


def _call(function: RewardFunc, arguments: dict[str, Any]) -> Any:
    result = function(**own_copy(accepted(function, arguments)))
    return list(result) if isinstance(result, Iterator) else result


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


def _unwrapped(function: RewardFunc) -> RewardFunc:
    return function.func if isinstance(function, partial) else function


def _distinct_names(functions: Iterable[RewardFunc]) -> list[str]:
    names, seen = [], Counter[str]()
    for function in functions:
        inner = _unwrapped(function)
        name = getattr(inner, "__name__", type(inner).__name__)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return names
