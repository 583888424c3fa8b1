"""Where users' coroutines run: on one loop, since clients bind to it, in a thread of its own."""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakSet

_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []
_cancelled: WeakSet[asyncio.Task[None]] = WeakSet()


def schedule(coroutine: Coroutine[Any, Any, None]) -> None:
    """A spare loop stands in for as long as a cancelled task blocks the first."""
    with _lock:
        loop = next((loop for loop in _loops if asyncio.current_task(loop) not in _cancelled), None)
        if loop is None:
            _loops.append(loop := asyncio.new_event_loop())
            # All rollouts share it. With a limit, slow `to_thread` calls would stall the others.
            loop.set_default_executor(ThreadPoolExecutor(sys.maxsize))
            threading.Thread(target=_run, args=[loop], name="fp8lora-async", daemon=True).start()
    asyncio.run_coroutine_threadsafe(coroutine, loop)


def cancel(task: asyncio.Task[None]) -> None:
    _cancelled.add(task)
    task.get_loop().call_soon_threadsafe(task.cancel)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A task's `sys.exit()` comes out here, as well as where that task is awaited.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
