"""Carries out a turn's calls. Whatever goes wrong becomes a result for the model to read.

A name only ever selects one of the user's functions. Nothing that the model wrote is evaluated.
"""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from fp8lora.data.chat.messages import is_parts, text_of
from fp8lora.episodes.toolbox import Seat
from fp8lora.user_code.copies import own_copy
from fp8lora.user_code.watchdog import Overdue

FAILURES = ("malformed", "unknown", "raised", "timed_out", "too_long")
NO_NAME = "unknown"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None
    flaw: str | None = None  # Why it could not be read, if it could not.


class Result(NamedTuple):
    call: Call
    text: str
    failure: str | None = None  # One of `FAILURES`.


class Calls:
    """Runs them in order, each when the one before has ended. Nothing here waits."""

    def __init__(self, seat: Seat, calls: Sequence[Call], timeout: float | None) -> None:
        self._seat, self._calls, self._timeout = seat, calls, timeout
        self.results: list[Result] = []
        self.running: Future[Any] | None = None
        self.deadline = math.inf

    def advance(self) -> bool:
        """Whether every call has its result."""
        while len(self.results) < len(self._calls):
            call = self._calls[len(self.results)]
            if call.flaw:
                result = _failed(call, "malformed", f"The tool call is malformed: {call.flaw}")
            elif call.name not in self._seat.tools:
                problem = f"No tool is named {call.name!r:.60}. Use {', '.join(self._seat.tools)}."
                result = _failed(call, "unknown", problem)
            else:
                running = self.running = self.running or self._start(call)
                if not running.done() and time.monotonic() < self.deadline:
                    return False
                self.running, result = None, self._outcome(call, running)
            self.results.append(result)
        return True

    def abandon(self) -> None:
        self._seat.is_spoiled = True
        self._seat.worker.stop()

    def _start(self, call: Call) -> Future[Any]:
        self.deadline = time.monotonic() + (self._timeout or math.inf)
        tool = partial(self._seat.tools[call.name], **own_copy(call.arguments))
        return self._seat.worker.submit(tool, self._timeout)

    def _outcome(self, call: Call, future: Future[Any]) -> Result:
        if not future.done() or (not future.cancelled() and type(future.exception()) is Overdue):
            self.abandon()
            return _failed(call, "timed_out", f"No result within {self._timeout:g} seconds.")
        try:
            if (error := future.exception()) is None:
                value = future.result()
                return Result(call, text_of(value) if is_parts(value) else str(value))
        except Exception as other:  # It cancelled itself, or its value cannot be made text.
            error = other
        return _failed(call, "raised", str(error) or type(error).__name__)


def _failed(call: Call, failure: str, message: str) -> Result:
    return Result(call, str({"error": message}), failure)  # The form that TRL's models have seen.
