"""The address that agents call. It only moves bytes between each of them and its own episode."""

import asyncio
import hashlib
import json
import logging
import resource
import secrets
import socket
import threading
from collections import defaultdict, deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from fp8lora.episodes.agent.wire import MODEL, Answer, Refusal

MOST_BYTES = 8 * 2**20

_CONNECTIONS = 4096  # A whole step's agents may connect at once.
_NO_SUCH_KEY = Refusal("this key opens no running rollout", code="invalid_api_key", status=401)
_MODEL = {"id": MODEL, "object": "model", "created": 0, "owned_by": "fp8lora"}
_LOOKUPS = {"/v1/models": {"object": "list", "data": [_MODEL]}, f"/v1/models/{MODEL}": _MODEL}
# aiohttp's messages can quote a request's headers, and with them its key.
_NO_LOG = logging.Logger(__name__, logging.CRITICAL + 1)


@dataclass
class Exchange:
    answer: Future[Answer] = field(default_factory=Future)
    is_unheard: bool = False  # Its client hung up before the answer.

    def settle(self, answer: Answer) -> None:
        with suppress(InvalidStateError):  # The line was closed first.
            self.answer.set_result(answer)


class Line:
    """One rollout's requests, in the order in which they came."""

    def __init__(self) -> None:
        self.key, self.is_open = f"sk-{secrets.token_hex(24)}", True
        self.refusal: Refusal | None = None  # The latest, which the agent may keep to itself.
        self._queue = deque[tuple[bytes, Exchange]]()
        self._by_body = defaultdict[bytes, list[Exchange]](list)
        self._lock, self._news = threading.RLock(), Future[None]()

    def is_busy(self) -> bool:
        return bool(self._queue)

    def ask(self, body: bytes, is_retry: bool) -> Exchange:
        """A retry gets the first try's answer. Any other repeat asks for a new sample."""
        with self._lock:
            earlier = self._by_body[hashlib.sha256(body).digest()]
            if tries := [each for each in earlier if each.is_unheard] or earlier * is_retry:
                tries[-1].is_unheard = False
                return tries[-1]
            earlier.append(exchange := Exchange())
            self._queue.append((body, exchange))
            self._wake()
            return exchange

    def news(self) -> Future[None]:
        """Done once a request is waiting, or the line is closed."""
        with self._lock:
            self._news = Future()
            if self._queue or not self.is_open:
                self._wake()
            return self._news

    @property
    def request(self) -> bytes:
        return self._queue[0][0]

    def answer(self, answer: Answer) -> None:
        with self._lock:
            self._queue.popleft()[1].settle(answer)

    def refuse(self, refusal: Refusal) -> Answer:
        self.refusal = refusal if self.is_open else self.refusal
        return refusal.answer

    def close(self) -> None:
        with self._lock:
            self.is_open = False
            self._wake()

    def _wake(self) -> None:
        for _, exchange in () if self.is_open else self._queue:
            exchange.settle(_NO_SUCH_KEY.answer)
        if not self._news.done():
            self._news.set_result(None)


class Server:
    """It has a thread and an event loop of its own, which no agent can block."""

    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}  # By key.
        # A rollout takes two sockets, and the usual soft limit is 1024 files. macOS may refuse.
        with suppress(ValueError):
            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        listener = socket.create_server(("127.0.0.1", 0), backlog=_CONNECTIONS)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._closing = Future[None]()
        serving = self._serve(listener)
        self._thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self._thread.start()

    def close(self) -> None:
        for line in list(self.lines.values()):
            line.close()
        self._closing.set_result(None)
        if self._thread is not threading.current_thread():  # A finalizer runs on any.
            self._thread.join()

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=MOST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            app, access_log=None, logger=_NO_LOG, handler_cancellation=True, shutdown_timeout=1
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_CONNECTIONS).start()
        await asyncio.wrap_future(self._closing)
        await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        status, body, content_type = await self._answer(request)
        return web.Response(status=status, body=body, content_type=content_type)

    async def _answer(self, request: web.Request) -> Answer:
        line = self.lines.get(request.headers.get("Authorization", "").rpartition(" ")[2])
        if not (line and line.is_open):
            return _NO_SUCH_KEY.answer
        route = request.method, request.path.rstrip("/")
        if route[0] == "GET" and route[1] in _LOOKUPS:
            return Answer(200, json.dumps(_LOOKUPS[route[1]]).encode())
        if route != ("POST", "/v1/chat/completions"):
            problem = (
                f"fp8lora serves POST /v1/chat/completions, and not {' '.join(route):.80}. In the "
                "Agents SDK, use OpenAIChatCompletionsModel"
            )
            return line.refuse(Refusal(problem, status=404))
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return line.refuse(Refusal(f"a request may have {MOST_BYTES} bytes", status=413))
        exchange = line.ask(body, request.headers.get("X-Stainless-Retry-Count", "0") != "0")
        try:
            return await asyncio.shield(asyncio.wrap_future(exchange.answer))
        except asyncio.CancelledError:
            exchange.is_unheard = True
            raise
