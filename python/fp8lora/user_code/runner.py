"""The one way to call a user's function: a tool, an environment's method or a reward.

Timeouts: a watchdog ends a late call's `Job` with `Overdue`. A coroutine is then cancelled, a
function on the main thread is interrupted, and one on any other thread is left to itself.
Exits: `sys.exit()` fails the call with `Exited`, as any exception would.
The working folder: it is put back as soon as no call is running.
"""

import asyncio
import inspect
import logging
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import AbstractContextManager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from fp8lora.user_code import event_loop
from fp8lora.user_code.shutdown import limit_shutdown

logger = logging.getLogger(__name__)

SLOW_SECONDS = 60.0

# SIGALRM belongs to the call: math-verify and most sandboxes time themselves with it.
_SIGNAL = getattr(signal, "SIGVTALRM", 0)
_TICK_SECONDS = 0.1  # Each look at every job takes the interpreter from the sampler.
_REPEAT_SECONDS = 1.0  # Between interruptions of a call that swallows them.

_Queue = SimpleQueue[Callable[[], None] | None]


class Overdue(Exception):
    """The call gave no result in time."""


class Exited(ValueError):
    """The call tried to end the process, or raised something else that is no `Exception`."""


class _Interruption(BaseException):
    """Not an `Exception`, so that a retry loop inside the call does not swallow it."""


class Reminder:
    """Names a call that is still running after `seconds`, once for each name."""

    def __init__(self, advice: str, seconds: float | None = None) -> None:
        self.seconds = min(seconds or SLOW_SECONDS, SLOW_SECONDS)
        self._advice, self._named = advice, set[str]()

    def __call__(self, name: str) -> None:
        if name not in self._named:
            self._named.add(name)
            logger.warning("%s has been running for %g s. %s.", name, self.seconds, self._advice)


class Job(Future[Any], AbstractContextManager["Job"]):
    """One call. It is done by its deadline, whatever the function does.

    `is_excused` tells whether a call that is late is only waiting for the run.
    """

    def __init__(self, name: str, timeout: float | None, reminder: Reminder | None) -> None:
        super().__init__()
        self.name, self._timeout, self._reminder = name, timeout or math.inf, reminder
        self.is_excused: Callable[[], bool] = lambda: False
        self._started = self._deadline = math.inf  # Its time in a queue does not count.
        self._task: asyncio.Task[None] | None = None
        self.is_abandoned = self.holds_main_thread = False

    def start_clock(self) -> None:
        self._started = time.monotonic()
        self._deadline = self._started + self._timeout

    def __exit__(self, *unused: Any) -> None:
        """A signal that ends the wait for it, or an episode that is dropped, ends the call too."""
        self.abandon()

    def wait(self) -> Any:
        with self:
            return self.result()

    def abandon(self) -> None:
        """Gives up on it, unless it is done."""
        if not self.done():
            self.is_abandoned = True
            _watchdog.has_abandoned = True
            if self._task:
                event_loop.cancel(self._task)
            self._end()

    def run(self, call: Callable[[], Any]) -> None:
        if self.done():
            return
        is_main = threading.current_thread() is threading.main_thread()
        try:
            try:
                self.holds_main_thread = is_main
                self.start_clock()  # Only now would a timeout interrupt it.
                value = call()
            finally:
                self.holds_main_thread = False
        except BaseException as error:
            self.holds_main_thread = False  # An interruption may have come just above.
            is_own = isinstance(error, _Interruption) and self.is_abandoned
            self._end(error=error)
            if is_main and not is_own and _is_from_signal(error):
                raise
        else:
            if not inspect.iscoroutine(value):
                self._end(value)
            elif self.is_abandoned:
                value.close()
                self._end()
            else:
                event_loop.schedule(self._await(value))

    def check(self, now: float) -> None:
        """The watchdog's look at it."""
        # In this order, since a call's clock starts anew just before its excuse ends.
        if not self.is_excused() and now >= self._deadline:
            self._deadline = now + _REPEAT_SECONDS
            self.abandon()
            if self.holds_main_thread:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
        elif self._reminder and self._started + self._reminder.seconds <= now:
            self._reminder(self.name)

    async def _await(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._task = asyncio.current_task()
        try:
            if self.is_abandoned:
                return coroutine.close()
            self._end(await coroutine)
        except BaseException as error:
            self._end(error=error)

    def _end(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.holds_main_thread:
            _watchdog.remove(self)  # First, so that whoever waits finds the folder put back.
        if self.is_abandoned:
            error = Overdue(f"{self.name} gave no result in time")
        elif error is not None and not isinstance(error, Exception):
            cause, error = error, Exited(f"{self.name} ended with {error!r}")
            error.__cause__ = cause
        with suppress(InvalidStateError):  # Its deadline came first.
            self.set_result(value) if error is None else self.set_exception(error)


class Runner:
    """Runs plain functions on a thread of its own, or else on the caller's.

    Its calls share that thread, since a connection or a browser may be bound to one. The thread is
    a daemon: a call that never returns must not keep the process from ending.
    """

    def __init__(self, *, has_thread: bool = False, reminder: Reminder | None = None) -> None:
        self._has_thread, self._reminder = has_thread, reminder
        self._queue: _Queue | None = None
        self._last: Job | None = None
        self._had_abandoned = False

    @property
    def has_abandoned(self) -> bool:
        """Whether it ever gave up on a call, which may still be at work."""
        return self._had_abandoned or bool(self._last and self._last.is_abandoned)

    def start(self, name: str, call: Callable[[], Any], timeout: float | None = None) -> Job:
        """`name` is what messages call it. A coroutine that `call` returns is awaited."""
        if self._last and self._last.is_abandoned:
            self._had_abandoned = True
            self.stop()  # That call may hold the thread for good.
        job = self._last = Job(name, timeout, self._reminder)
        _watchdog.add(job)
        may_signal = _SIGNAL and threading.current_thread() is threading.main_thread()
        if self._has_thread:
            self._queue = self._queue or _new_thread()
            self._queue.put(partial(job.run, call))
        elif timeout and not may_signal:  # Then only a call on another thread can be given up on.
            returned, queue = Future[None](), _new_thread()
            for work in (partial(job.run, call), partial(returned.set_result, None), None):
                queue.put(work)
            wait([job, returned], return_when=FIRST_COMPLETED)
        else:
            if timeout:
                signal.signal(_SIGNAL, _interrupt)
            job.run(call)
        return job

    def stop(self) -> None:
        """Abandons a running call, and lets the thread end. A later call gets a new one."""
        if self._last:
            self._last.abandon()
        if self._queue:
            self._queue.put(None)
        self._queue = None


def running_jobs() -> list[Job]:
    return [job for job in list(_watchdog.jobs) if not job.done()]


class _Watchdog:
    """Keeps running jobs' deadlines, and the folder. It has a thread only while there are any."""

    def __init__(self) -> None:
        self.jobs: set[Job] = set()
        self.has_abandoned = False
        self._lock, self._is_watching, self._folder = threading.RLock(), False, os.curdir

    def add(self, job: Job) -> None:
        limit_shutdown(self._has_left_work)
        with self._lock:
            if not self.jobs:
                with suppress(FileNotFoundError):  # An abandoned call went to one that is gone.
                    self._folder = os.getcwd()
            self.jobs.add(job)
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="fp8lora-watchdog", daemon=True).start()

    def remove(self, job: Job) -> None:
        with self._lock, suppress(KeyError, OSError):
            self.jobs.remove(job)
            if not self.jobs:
                os.chdir(self._folder)

    def _has_left_work(self) -> bool:
        return self.has_abandoned or bool(self.jobs)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not (jobs := list(self.jobs)):
                    self._is_watching = False
                    return
            for job in jobs:
                job.check(time.monotonic())


_watchdog = _Watchdog()


def _new_thread() -> _Queue:
    """It runs what is put in the queue, until that is None."""

    def serve() -> None:
        for work in iter(queue.get, None):
            work()

    queue = _Queue()
    threading.Thread(target=serve, name="fp8lora-user-code", daemon=True).start()
    return queue


def _interrupt(*unused: Any) -> None:
    if any(job.is_abandoned and job.holds_main_thread for job in list(_watchdog.jobs)):
        raise _Interruption


def _is_from_signal(error: BaseException) -> bool:
    """Whether it is meant for the run, as Ctrl-C is, and is not the call's own doing."""
    if isinstance(error, Exception | KeyboardInterrupt):
        return isinstance(error, KeyboardInterrupt)
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
