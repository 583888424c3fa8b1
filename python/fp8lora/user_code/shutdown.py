"""Lets the process end, though a call that was given up on left work in an executor.

Python waits for the workers of every executor as it exits, daemons or not, and has no public way
to stop that. But an exception ends the wait, as Ctrl-C would, and leaves the exit status alone.
"""

import atexit
import signal
import threading
from collections.abc import Callable
from concurrent.futures import process, thread
from functools import cache
from typing import Any

_GRACE_SECONDS = 5.0


@cache
def limit_shutdown(is_needed: Callable[[], bool]) -> None:
    def start_timer() -> None:
        if is_needed():
            signal.signal(signal.SIGALRM, _stop_waiting)
            signal.setitimer(signal.ITIMER_REAL, _GRACE_SECONDS, _GRACE_SECONDS)
            atexit.register(signal.alarm, 0)  # It runs first, so no other handler is cut short.

    threading._register_atexit(start_timer)  # type: ignore[attr-defined]


def _stop_waiting(*unused: Any) -> None:
    managers: list[Any] = list(process._threads_wakeups)
    ignored = {threading.main_thread(), *thread._threads_queues, *managers}
    if all(other.daemon or other in ignored for other in threading.enumerate()):
        for manager in managers:
            for worker in list(manager.processes.values()):
                worker.kill()
        signal.alarm(0)
        raise TimeoutError("exiting without the work that a timed-out call left in an executor")
