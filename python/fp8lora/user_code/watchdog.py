"""Waits for a call that may be slow, or may never return."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

# SIGALRM belongs to the call: math-verify and most sandboxes time themselves with it.
_SIGNAL = getattr(signal, "SIGVTALRM", None)
_REPEAT_SECONDS = 1.0


class Overdue(BaseException):
    """Not an `Exception`, so that a retry loop inside the call does not swallow it."""


def call_within(seconds: float | None, call: Callable[[], Any]) -> Any:
    """`call()`, or `Overdue`. A call from the main thread stays there, and may use signals."""
    if seconds is None:
        return call()
    if _SIGNAL and threading.current_thread() is threading.main_thread():
        return _interrupted_after(seconds, call, _SIGNAL)
    return _abandoned_after(seconds, call)


def _interrupted_after(seconds: float, call: Callable[[], Any], number: int) -> Any:
    done, caller = threading.Event(), threading.get_ident()
    is_running, is_late = True, False

    def interrupt(*unused: Any) -> None:
        nonlocal is_late
        if is_running:
            is_late = True
            raise Overdue

    def watch() -> None:
        delay = seconds
        while not done.wait(delay):
            signal.pthread_kill(caller, number)
            delay = _REPEAT_SECONDS

    previous = signal.signal(number, interrupt)
    watcher = threading.Thread(target=watch, name="fp8lora-watchdog", daemon=True)
    try:
        watcher.start()
        result = call()
    finally:
        is_running = False
        done.set()
        if watcher.is_alive():
            watcher.join()
        signal.signal(number, previous)
    if is_late:  # A bare `except` caught it, so the result is not the function's own.
        raise Overdue
    return result


def _abandoned_after(seconds: float, call: Callable[[], Any]) -> Any:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fp8lora-reward", daemon=True).start()
    if not wait([future], seconds).done:
        raise Overdue
    return future.result()
