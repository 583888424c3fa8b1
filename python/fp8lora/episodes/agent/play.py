"""The script of an agent's episode: it runs the user's function, and serves its requests."""

import importlib.util
import inspect
import json
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from fp8lora.data.chat.messages import Messages
from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import Row, RowWarnings
from fp8lora.episodes.agent.session import Session
from fp8lora.episodes.agent.wire import MODEL, Refusal, Request, read_request
from fp8lora.episodes.episode import AgentRun, Dialogue, Episode, Prompt
from fp8lora.episodes.format import ToolFormat
from fp8lora.episodes.play import Opening
from fp8lora.guards.nesting import map_texts
from fp8lora.guards.terminal import printable
from fp8lora.rollout.driver import Pause, Script
from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.seeds import mixed
from fp8lora.user_code.arguments import accepted, own_copy, seed_if_named
from fp8lora.user_code.runner import Job, Runner

if TYPE_CHECKING:
    from fp8lora.episodes.agent.server import Server

# A sampler's round waits no longer for an agent, which may itself be waiting for another's answer.
_PATIENCE_SECONDS = 1.0
_NO_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
_CUT_OFF = (
    "the agent raised when its rollout ran out of tokens, so it gave no reward of its own. Raise "
    "max_completion_length or max_prompt_length, or catch the error and return a low reward"
)


class AgentError(ValueError):
    """No rollout of a batch came through."""


class AgentPlayer:
    """`timeout` is the seconds that an agent may take between an answer and its next request."""

    def __init__(self, agent: Callable[..., Any], encoder: Encoder, timeout: float | None) -> None:
        if not callable(agent):
            raise TypeError(f"agent must be a function, not {agent!r:.60}")
        if not importlib.util.find_spec("aiohttp"):
            raise ModuleNotFoundError("an agent needs a server: pip install 'fp8lora[agents]'")
        own = getattr(encoder.tokenizer, "chat_template", None)
        if not (own or encoder.chat_template_kwargs.get("chat_template")):
            raise ValueError("an agent needs a tokenizer with a chat template")
        self._agent, self._encoder, self._timeout = agent, encoder, timeout
        self._formats: dict[tuple[str, ...], ToolFormat] = {}
        self._server: Server | None = None
        self._warn = RowWarnings()

    def open(self, prompt: Prompt, copies: int, sampling: Sampling, longest: int) -> list[Opening]:
        """A group's episodes. Each has its seed already, since their requests come in any order."""
        openings, origin = [], f"the agent's request for {prompt.row.origin}"

        @lru_cache(1)  # The whole group mostly starts with the same request.
        def encode(row: str) -> list[int]:
            return self._encoder.prompt(Row(json.loads(row), origin))

        for copy in range(copies):
            session = Session(self._encoder, self._format, encode, sampling, longest)
            script, seed = self._script(prompt, session), mixed(prompt.task_seed, copy)
            openings.append(Opening(script, seed=seed, patience=_PATIENCE_SECONDS))
        return openings

    def close(self) -> None:
        if self._server:
            self._close_server()
        self._server = None

    def _script(self, prompt: Prompt, session: Session) -> Script[Episode]:
        from fp8lora.episodes.agent.server import Line, Server  # It needs aiohttp.

        yield Pause(session.sampling.max_new_tokens)
        if self._server is None:
            self._server = Server()
            self._close_server = weakref.finalize(self, self._server.close)
        runner = Runner(has_thread=not inspect.iscoroutinefunction(self._agent))
        line, request = Line(), None
        with ExitStack() as stack:
            self._server.lines[line.key] = line
            stack.callback(self._server.lines.pop, line.key)
            stack.callback(runner.stop)
            address = {"base_url": self._server.url, "api_key": line.key, "model": MODEL}
            call = partial(self._agent, **self._arguments(prompt, address))
            job = runner.start("The agent", call, self._timeout)
            job.is_excused = line.is_busy
            job.add_done_callback(lambda _: line.close())
            yield line.news()
            while line.is_open:
                try:
                    session.check_size(line.request)
                    request = read_request(line.request, request)
                    self._warn_of_overruled(prompt.row, request, session.sampling)
                    answer = yield from session.serve(request, lambda: line.is_open)
                    job.start_clock()
                except Refusal as refusal:
                    answer = line.refuse(refusal)
                line.answer(answer)
                yield line.news()
        return self._episode(prompt.row, session, job, line.refusal, line.key)

    def _arguments(self, prompt: Prompt, address: dict[str, str]) -> dict[str, Any]:
        row = prompt.row
        for name in row.keys() & address.keys():
            self._warn(row, f"the agent's {name} is the endpoint's, so it is not given that column")
        arguments = seed_if_named(self._agent, prompt.task_seed) | own_copy(dict(row)) | address
        return accepted(self._agent, arguments)

    def _format(self, tools: list[dict[str, Any]]) -> ToolFormat:
        if (names := tuple(tool["function"]["name"] for tool in tools)) not in self._formats:
            if len(self._formats) > 256:  # Each row may bring tools of its own.
                self._formats.clear()
            self._formats[names] = ToolFormat(self._encoder, tools)
        return self._formats[names]

    def _warn_of_overruled(self, row: Row, request: Request, sampling: Sampling) -> None:
        ours = vars(sampling) | _NO_PENALTIES
        if others := ", ".join(n for n, value in request.sampling.items() if value != ours.get(n)):
            problem = f"the run's sampling settings take the place of the agent's {others}"
            self._warn(row, problem, kind="sampling")
        if request.model != MODEL:
            problem = "the agent asked for another model than it was given, and the policy answered"
            self._warn(row, problem)

    def _episode(
        self, row: Row, session: Session, job: Job, refusal: Refusal | None, key: str
    ) -> Episode:
        history, (failure, problem) = session.history, self._failure(job, session)
        refused = f"its request was refused: {refusal}"
        opening, rest = _divided(_without(key, session.conversation), len(session.first_request))
        seen = Row(row | {"prompt": opening or row.get("prompt")}, row.origin)
        episode = partial(Episode, seen, dialogue=Dialogue(rest))
        if failure:
            problem += f", and {refused}" if refusal and str(refusal) not in problem else ""
            problem = printable(_without(key, problem)[:1000])
            self._warn(row, f"{problem}. That rollout has no reward, and is not trained", failure)
            run = AgentRun((), history.turns, None, failure, problem)
            return episode([], Completion([], [], truncated=False), agent=run)
        if job.exception():
            self._warn(row, _CUT_OFF)
        if refusal and not refusal.code:  # An agent may well recover from a full context.
            self._warn(row, printable(_without(key, f"the agent went on after {refused}")), "went")
        branches = history.branches(session.is_out_of_room)
        run = AgentRun(branches, history.turns, None if job.exception() else job.result())
        ids, completion, _ = branches[-1]
        return episode(ids, completion, last_turn_start=history.last_turn_start, agent=run)

    def _failure(self, job: Job, session: Session) -> tuple[str | None, str]:
        if job.is_abandoned:
            return "timed_out", f"the agent was silent for agent_timeout = {self._timeout:g} s"
        if error := job.exception():
            if session.is_out_of_room and session.history.turns:  # It was cut off.
                return None, ""
            return "raised", f"the agent raised {_described(error)}"
        if not _is_reward(reward := job.result()):
            return "raised", f"the agent returned {reward!r}, and not a finite number or None"
        if not session.history.turns:
            return "silent", "the agent ended with no reply from its base_url"
        return None, ""


def _described(error: BaseException) -> str:
    """With its last line outside libraries, and the cause of such as "Connection error"."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__ or (error.__cause__ or error).__traceback__)
    runner = inspect.getfile(Job)
    own = [f for f in frames if "/lib/python" not in f.filename and f.filename != runner]
    where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in own[-1:])
    cause = f" (from {error.__cause__!r})" if error.__cause__ and error.__traceback__ else ""
    return f"{type(error).__name__}{where}: {error}{cause}"


def _is_reward(value: Any) -> bool:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_number = isinstance(value, Real)
    return value is None or (is_number and not abs(value) > sys.float_info.max)


def _divided(conversation: Messages, first_length: int) -> tuple[Messages, Messages]:
    """Into a prompt and a completion. The first request may have held examples of replies."""
    replies = [i for i, message in enumerate(conversation) if message["role"] == "assistant"]
    start = first_length if first_length in replies else min(replies, default=0)
    return conversation[:start], conversation[start:]


def _without(key: str, value: Any) -> Any:
    """A failed command quotes its arguments, and a tool may print its environment."""
    return map_texts(lambda text: text.replace(key, "[key]"), value)
