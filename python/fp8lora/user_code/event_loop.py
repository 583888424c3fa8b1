"""Where users' async rewards and tools run."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any

_starting = threading.Lock()


def schedule(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    with _starting:
        return asyncio.run_coroutine_threadsafe(coroutine, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop, since clients bind to it. It has a thread, since notebooks run their own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fp8lora-async", daemon=True).start()
    return loop
