"""The user's tools and environments, with TRL's conventions."""

import inspect
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from fp8lora.data.chat.messages import read_messages
from fp8lora.data.rows import Row, is_token_ids
from fp8lora.episodes.reset import Resets
from fp8lora.guards.options import SettingError
from fp8lora.user_code.runner import Job, Reminder, Runner

logger = logging.getLogger(__name__)

Tool = Callable[..., Any]

ROUTE_COLUMN = "environment"
EMPTY_PROMPT = [{"role": "user", "content": ""}]
_NOT_TOOLS = ("reset", "on_reply", "get_reward")


@dataclass(eq=False)
class Seat:
    """What one rollout at a time may call."""

    runner: Runner
    environment: Any
    tools: dict[str, Tool] = field(default_factory=dict)
    leases: int = 0
    is_lent: bool = False


class Lease(NamedTuple):
    """One rollout's use of a seat. After its end, the environment is as it left it until reused."""

    seat: Seat
    number: int

    @property
    def is_latest(self) -> bool:
        return self.number == self.seat.leases

    def end(self) -> None:
        self.seat.is_lent = False


class Toolbox:
    """`factory` makes an environment, or maps the names in the rows' `environment` column to such.

    An environment is made once and reset for each rollout that it serves.
    """

    def __init__(
        self,
        tools: Sequence[Tool] | None,
        factory: Any,
        *,
        is_threaded: bool,
        timeout: float | None,
    ) -> None:
        self._tools, self._timeout, self._reset = list(tools or ()), timeout, Resets()
        reminder = Reminder("The run is waiting for it", timeout)
        self._new_runner = partial(Runner, has_thread=is_threaded, reminder=reminder)
        self._is_routed, self.has_environments = isinstance(factory, Mapping), factory is not None
        self._factories = dict(factory) if self._is_routed else {None: factory}
        if self.has_environments and not all(map(callable, self._factories.values() or [None])):
            raise SettingError(
                "environment_factory must be a class, a function that makes an environment, or a "
                f"dict of these, not {factory!r:.60}"
            )
        self._pools: dict[Any, list[Seat]] = {name: [] for name in self._factories}
        weakref.finalize(self, _stop, self._pools)
        self._schemas: dict[Any, list[dict[str, Any]]] = {}
        self._classes: dict[Any, type] = {}
        for name, pool in self._pools.items():
            pool.append(seat := self._new_seat(name))
            self._schemas[name] = [_schema(tool) for tool in seat.tools.values()]
            self._classes[name] = type(seat.environment)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """Of all that any rollout may call."""
        return [schema for schemas in self._schemas.values() for schema in schemas]

    @property
    def has_user(self) -> bool:
        """Whether an environment answers the model as its user."""
        return any(_has_method(kind, "on_reply") for kind in self._classes.values())

    def reward_functions(self) -> list[Tool]:
        """One for each class of environment that has `get_reward`, under the class's name."""
        classes = dict.fromkeys(self._classes.values())
        return [
            _OwnReward(kind, self._pools, self._timeout)
            for kind in classes
            if _has_method(kind, "get_reward")
        ]

    def shown(self, row: Row, observation: str = "") -> Row:
        """The row as the model sees it: with its tools' schemas, and what `reset` returned."""
        schemas = self._schemas[name := self._route(row)]
        has_turns = schemas or _has_method(self._classes[name], "on_reply")
        shown = Row(row | ({"tools": schemas} if schemas else {}), row.origin)
        if self.has_environments and row.get("prompt") is None:
            shown["prompt"] = EMPTY_PROMPT
        prompt = shown.require("prompt")
        if is_token_ids(prompt) or (has_turns and isinstance(prompt, str)):
            raise row.error(
                "tools and environments need a prompt of chat messages. --chat, or chat=True, "
                "makes one of text"
            )
        if isinstance(prompt, str):
            shown["prompt"] = prompt + observation
        elif observation:
            *earlier, last = read_messages(shown, "prompt")
            shown["prompt"] = [*earlier, last | {"content": last.get("content", "") + observation}]
        return shown

    def lend(self, row: Row, copies: int, task_seed: int) -> tuple[list[Lease], list[str]]:
        """Seats for a group's rollouts, all reset to one task, and what each `reset` returned."""
        pool = self._pools[name := self._route(row)]
        for spoiled in [seat for seat in pool if seat.runner.has_abandoned and not seat.is_lent]:
            spoiled.runner.stop()
            spoiled.leases += 1
            pool.remove(spoiled)
        while len(seats := [seat for seat in pool if not seat.is_lent][:copies]) < copies:
            pool.append(self._new_seat(name))
        for seat in seats:
            seat.leases += 1
        observations = [""] * copies
        if self.has_environments:
            columns = {k: v for k, v in row.items() if not (self._is_routed and k == ROUTE_COLUMN)}
            group = [(seat.environment, seat.runner) for seat in seats]
            observations = self._reset(group, Row(columns, row.origin), task_seed)
        for seat in seats:
            seat.is_lent = True
        return [Lease(seat, seat.leases) for seat in seats], observations

    def close(self) -> None:
        _stop(self._pools)

    def _route(self, row: Row) -> Any:
        if not self._is_routed:
            return None
        if not isinstance(name := row.require(ROUTE_COLUMN), str) or name not in self._factories:
            raise row.error(f"the environment {name!r:.60} is none of {list(self._factories)}")
        return name

    def _new_seat(self, name: Any) -> Seat:
        runner, factory = self._new_runner(), self._factories[name]
        seat = Seat(
            runner, runner.start("environment_factory", factory).wait() if factory else None
        )
        for tool in [*self._tools, *(_methods(seat.environment) if factory else ())]:
            if not (callable(tool) and hasattr(tool, "__name__")):
                raise SettingError(f"a tool must be a named function, not {tool!r:.60}")
            if seat.tools.setdefault(tool.__name__, tool) is not tool:
                raise ValueError(f"two tools are both named {tool.__name__}")
        return seat


class _OwnReward:
    def __init__(self, kind: Any, pools: Mapping[Any, list[Seat]], timeout: float | None) -> None:
        self.__name__, self._kind = kind.__name__, kind
        self._pools, self._timeout = pools, timeout

    def __call__(self, environments: list[Any]) -> list[Any]:
        seats = {id(seat.environment): seat for pool in self._pools.values() for seat in [*pool]}
        own = [seats[id(each)] for each in environments if type(each) is self._kind]
        name, jobs = f"{self.__name__}.get_reward", {}
        with ExitStack() as stack:
            for seat in own:
                timeout = self._timeout if seat.runner.has_abandoned else None
                job = seat.runner.start(name, seat.environment.get_reward, timeout)
                jobs[seat] = stack.enter_context(job)
            rewards = {id(seat.environment): self._result(seat, job) for seat, job in jobs.items()}
        return [rewards.get(id(each)) for each in environments]

    def _result(self, seat: Seat, job: Job) -> Any:
        try:
            return job.result()
        except Exception as error:
            if not seat.runner.has_abandoned:
                raise
            # The call that hung may still hold a lock or a connection.
            logger.warning(
                "A rollout gets no reward from %s: after a tool timed out, get_reward gave %r.",
                *(self.__name__, error),
            )
            return None


def _methods(environment: Any) -> list[Tool]:
    """Looked up on the class, which runs no property."""
    kind = type(environment)
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
    if "reset" not in names:
        raise SettingError(f"an environment needs a reset(**row) method: {kind.__name__} has none")
    public = (name for name in names if name[0] != "_" and name not in _NOT_TOOLS)
    return [getattr(environment, name) for name in public]


def _schema(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # It has a class of its own for each part that is missing.
        raise ValueError(
            f"the tool {tool.__name__} needs type hints and a docstring with an Args: section, "
            f"from which the model learns of it. A method that starts with _ is no tool. {error}"
        ) from error


def _has_method(kind: type, name: str) -> bool:
    """A subclass may set one to None, to do without it."""
    method = getattr(kind, name, None)
    if not (method is None or callable(method)):
        raise SettingError(f"{kind.__name__}.{name} must be a method or None, not {method!r:.60}")
    return method is not None


def _stop(pools: Mapping[Any, list[Seat]]) -> None:
    for pool in pools.values():
        for seat in pool:
            seat.runner.stop()
