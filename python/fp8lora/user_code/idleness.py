"""Event loops that can be waited for, until they have nothing left to run.

The sampler lets go of the interpreter at each of its calls into torch, and a loop at each call to
the system. Side by side, they wake each other at every one. In turns, they do the same work sooner.
"""

import asyncio
import selectors
import threading
import time

# A loop that has been busy for longer is blocked or overloaded, and is not waited for.
_PATIENCE_SECONDS = 0.05

_selectors: set["_Selector"] = set()
_idle = threading.Condition()


class _Selector(selectors.DefaultSelector):
    busy_since: float | None = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if (events := super().select(0)) or timeout == 0:
            return events
        with _idle:
            self.busy_since = None
            if _are_idle():
                _idle.notify_all()
        events = super().select(timeout)
        self.busy_since = time.monotonic()
        return events

    def is_busy(self) -> bool:
        if self.busy_since is None and super().select(0):  # Its thread is about to wake.
            return True
        return time.monotonic() < (self.busy_since or 0) + _PATIENCE_SECONDS

    def close(self) -> None:
        with _idle:
            _selectors.discard(self)
        super().close()


def new_loop() -> asyncio.AbstractEventLoop:
    with _idle:
        _selectors.add(selector := _Selector())
    return asyncio.SelectorEventLoop(selector)


def wait_for_loops() -> None:
    """Until each waits for a socket or a timer, or for a moment at most."""
    with _idle:
        _idle.wait_for(_are_idle, _PATIENCE_SECONDS)


def _are_idle() -> bool:
    return not any(selector.is_busy() for selector in _selectors)
