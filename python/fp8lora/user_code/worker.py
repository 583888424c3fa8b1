"""Runs one rollout's functions, so that a slow one holds no other rollout up."""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from fp8lora.user_code.event_loop import schedule
from fp8lora.user_code.watchdog import Overdue, call_within

_Job = tuple[Callable[[], Any], Future[Any]]


class Worker:
    """All its calls share a thread, since a connection or a browser may be bound to one.

    The thread is a daemon, unlike an executor's: a call that never returns must not keep the
    process from ending. Without `is_threaded`, only coroutines leave the caller's thread.
    """

    def __init__(self, *, is_threaded: bool) -> None:
        self._is_threaded = is_threaded
        self._jobs: SimpleQueue[_Job | None] | None = None
        self._coroutine: Future[Any] | None = None

    def submit(self, call: Callable[[], Any], timeout: float | None = None) -> Future[Any]:
        """`timeout` interrupts a call on the caller's thread, which could not do so itself."""
        future: Future[Any] = Future()
        if self._is_threaded:
            if self._jobs is None:
                self._jobs = SimpleQueue()
                options: dict[str, Any] = {"name": "fp8lora-tool", "daemon": True}
                threading.Thread(target=self._serve, args=[self._jobs], **options).start()
            self._jobs.put((call, future))
            return future
        try:
            result = call_within(timeout, call)
        except (Exception, Overdue) as error:
            future.set_exception(error)
            return future
        if inspect.iscoroutine(result):
            self._coroutine = future = schedule(result)
        else:
            future.set_result(result)
        return future

    def stop(self) -> None:
        """Cancels a running coroutine, and leaves a running function to itself."""
        if self._coroutine:
            self._coroutine.cancel()
        if self._jobs:
            self._jobs.put(None)
        self._jobs = self._coroutine = None

    def _serve(self, jobs: SimpleQueue[_Job | None]) -> None:
        for call, future in iter(jobs.get, None):
            try:
                if inspect.iscoroutine(result := call()):
                    self._coroutine = running = schedule(result)
                    result = running.result()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)
