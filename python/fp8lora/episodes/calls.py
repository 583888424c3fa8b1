"""Carries out a call. Whatever goes wrong becomes a result for the model to read.

A name only ever selects one of the user's functions. Nothing that the model wrote is evaluated.
"""

from collections.abc import Generator
from functools import partial
from typing import Any, NamedTuple

from fp8lora.data.chat.messages import is_parts, text_of
from fp8lora.episodes.toolbox import Seat
from fp8lora.user_code.arguments import own_copy
from fp8lora.user_code.runner import Job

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


def carry_out(call: Call, seat: Seat, timeout: float | None) -> Generator[Job, Any, Result]:
    """A part of an episode's script: it yields the job that it waits for."""
    if call.flaw:
        return _failed(call, "malformed", f"The tool call is malformed: {call.flaw}")
    if call.name not in seat.tools:
        problem = f"No tool is named {call.name!r:.60}. Use {', '.join(seat.tools)}."
        return _failed(call, "unknown", problem)
    tool = partial(seat.tools[call.name], **own_copy(call.arguments))
    with seat.runner.start(f"The tool {call.name}", tool, timeout) as job:
        yield job
    if job.is_abandoned:
        return _failed(call, "timed_out", f"No result within {timeout:g} seconds.")
    try:
        value = job.result()
        return Result(call, text_of(value) if is_parts(value) else str(value))
    except Exception as error:  # The tool's own, or its value cannot be made text.
        return _failed(call, "raised", str(error) or type(error).__name__)


def _failed(call: Call, failure: str, message: str) -> Result:
    return Result(call, str({"error": message}), failure)  # The form that TRL's models have seen.
