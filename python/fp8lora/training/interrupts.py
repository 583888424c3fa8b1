"""Turns SIGINT and SIGTERM into exceptions, at moments when a run can be saved."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """While held, a signal waits in `pending`. A handler that the program set still decides."""

    def __init__(self) -> None:
        self.pending = 0
        self._is_held = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.pending, self._is_held = 0, False
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._previous[number] = handler
                    signal.signal(number, self._handle)
            if os.name == "posix":  # A reward function must be able to end its own workers.
                os.register_at_fork(after_in_child=self._restore)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                self.release()
        finally:
            self._restore()

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        """Delivers a signal that waited, or whose exception some `except:` swallowed."""
        self._is_held = False
        if self.pending:
            self._handle(self.pending, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.pending = number
        if self._is_held:
            return
        self._is_held = True  # A second signal must not cut the way out short.
        handler = self._previous.get(number)
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, frame)  # Python's own raises KeyboardInterrupt.
        self.pending, self._is_held = 0, False

    def _restore(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
