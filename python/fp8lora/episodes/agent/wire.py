"""OpenAI's chat completions: what a request asks for, and the bytes of an answer."""

import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from fp8lora.data.chat.messages import (
    Message,
    Messages,
    read_messages,
    read_variables,
    thought_of,
    tool_call,
)
from fp8lora.data.rows import MAX_NESTING, DataError, Row, RowWarnings, is_gap
from fp8lora.episodes.format import whole_characters
from fp8lora.guards.nesting import nests_deeper_than

MODEL = "policy"
MOST_STOPS, LONGEST_STOP = 16, 256

_ROLES = ("system", "user", "assistant", "tool")
# The run's own settings take their place.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# They ask nothing of the answer.
_BOOKKEEPING = re.compile("user|metadata|store|service_tier|safety_identifier|prompt_cache_.*")
_EMPTY: tuple[Any, ...] = (None, "", [], {})
# Only these values are served.
_FIXED = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


class Answer(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"


class Refusal(Exception):
    """A request that is not served. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.code = code
        error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
        self.answer = Answer(status, json.dumps({"error": error}).encode())


class Request(NamedTuple):
    model: Any
    messages: Messages  # Thoughts are in `reasoning_content`, and a call's arguments are a dict.
    given: list[Any]  # The messages as they came.
    variables: dict[str, Any]  # For the chat template, with any `tools`.
    callable: list[str]  # The tools that the reply may call.
    must_call: bool
    most_calls: int | None
    stops: list[str]
    max_tokens: int | None
    sampling: dict[str, Any]
    stream: bool
    streams_usage: bool


def read_request(body: bytes, last: Request | None) -> Request:
    """Raises a `Refusal` for anything that would not be honoured. It may extend the `last`."""
    fields = _Fields(body)
    kwargs = fields.take("chat_template_kwargs", dict, {})
    if effort := fields.take("reasoning_effort", str):
        kwargs["reasoning_effort"] = effort
    for tool in (tools := fields.take("tools", list, [])):
        if not _function_name(tool):
            raise Refusal(f"tools must be named functions, not {tool!r:.60}", "tools")
    if "tools" in kwargs:
        raise Refusal("chat_template_kwargs cannot set 'tools'", "chat_template_kwargs")
    try:
        variables = read_variables(Row({"chat_template_kwargs": kwargs}, "request"), RowWarnings())
    except DataError as error:
        raise Refusal(str(error), "chat_template_kwargs") from None
    limits = {name: fields.take(name, int) for name in ("max_tokens", "max_completion_tokens")}
    for name in (name for name, limit in limits.items() if limit is not None and limit < 1):
        raise Refusal(f"{name} must be at least 1", name)
    request = Request(
        fields.take("model", str, MODEL),
        _messages(given := fields.take("messages", list, []), last),
        given,
        variables | ({"tools": tools} if tools else {}),
        *_choice(fields.take("tool_choice", str | dict, "auto"), tools),
        None if fields.take("parallel_tool_calls", bool, True) else 1,
        _stops(fields.take("stop", str | list, [])),
        min(filter(None, limits.values()), default=None),
        {name: fields.take(name, int | float) for name in _SAMPLING if name in fields},
        fields.take("stream", bool, False),
        bool(fields.take("stream_options", dict, {}).get("include_usage")),
    )
    for name, value in fields.items():
        if not _BOOKKEEPING.fullmatch(name) and value != _FIXED.get(name):
            other = f" other than {json.dumps(_FIXED[name])}" if name in _FIXED else ""
            raise Refusal(f"fp8lora does not serve {name!r:.60}{other}", name[:60])
    return request


def answer(request: Request, reply: Message, is_cut: bool, read: int, written: int) -> Answer:
    """`read` and `written` count tokens. A stream's events are all sent at once."""
    calls = [
        call | {"function": call["function"] | {"arguments": _arguments_text(call)}}
        for call in reply.get("tool_calls", ())
    ]
    message = reply | ({"content": reply["content"] or None, "tool_calls": calls} if calls else {})
    reason = "length" if is_cut else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": MODEL}
    if not request.stream:
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return Answer(200, json.dumps(whole).encode())
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else reason}]}
        for delta in _deltas(message)
    ]
    chunks += [{"choices": [], "usage": usage}] * request.streams_usage
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return Answer(200, text.encode(), "text/event-stream")


def _deltas(message: Message) -> Iterator[Message]:
    yield {"role": "assistant", "content": None if "tool_calls" in message else ""}
    yield from ({key: message[key]} for key in ("reasoning_content", "content") if message.get(key))
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [{"index": index, **call}]}
    yield {}


def _arguments_text(call: Message) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


class _Fields(dict[str, Any]):
    """Those of a request that are not empty, and have not been taken yet."""

    def __init__(self, body: bytes) -> None:
        try:
            fields = _parsed(body)
        except ValueError as error:
            raise Refusal(f"the request cannot be read: {error}") from None
        super().__init__({name: value for name, value in fields.items() if value not in _EMPTY})

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        value = self.pop(name, default)
        if not isinstance(value, kind | None) or (isinstance(value, bool) and kind is not bool):
            raise Refusal(f"{name} cannot be {value!r:.60}", name)
        return value


def _parsed(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict) or nests_deeper_than(value, MAX_NESTING):
        raise ValueError(f"it is not a JSON object of at most {MAX_NESTING} levels")
    return value


def _messages(given: list[Any], last: Request | None) -> Messages:
    known = last.messages if last and given[: len(last.given)] == last.given else []
    blank = {"content": ""}  # A reply may have had none.
    given = [m | blank if isinstance(m, dict) and is_gap(m.get("content")) else m for m in given]
    try:
        new = read_messages(Row({"messages": given}, "request"), "messages", skip=len(known))
    except DataError as error:
        raise Refusal(str(error), "messages") from None
    if new and new[-1]["role"] == "assistant":
        raise Refusal("the last of the messages cannot be the assistant's", "messages")
    names = {c["id"]: c["function"]["name"] for m in known for c in m.get("tool_calls", ())}
    return known + [_message(message, names) for message in new]


def _message(given: Message, names: dict[str, str]) -> Message:
    """Without whatever else a client echoes. `names` has the calls so far, by id, and gains any."""
    if (role := given["role"].replace("developer", "system")) not in _ROLES:
        raise Refusal(f"messages cannot have the role {role!r:.60}", "messages")
    message = {"role": role, "content": given["content"]}
    if role == "tool":
        if (id_ := str(given.get("tool_call_id"))) not in names:
            raise Refusal(f"no call in the messages has the tool_call_id {id_!r:.60}", "messages")
        return message | {"name": names[id_], "tool_call_id": id_}
    if role != "assistant":
        return message | {key: given[key] for key in given.keys() & {"name"}}
    if thought := thought_of(given):
        message["reasoning_content"] = thought
    for call in given.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        try:
            arguments = arguments if isinstance(arguments, dict) else _parsed(str(arguments))
        except ValueError as error:
            problem = f"the arguments of a call in the messages cannot be read: {error}"
            raise Refusal(problem, "messages") from None
        names[id_ := str(call.get("id"))] = name
        message.setdefault("tool_calls", []).append(tool_call(id_, name, arguments))
    return message


def _function_name(value: Any) -> str | None:
    match value:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None


def _choice(choice: Any, tools: list[dict[str, Any]]) -> tuple[list[str], bool]:
    names = [tool["function"]["name"] for tool in tools]
    if choice in ("auto", "none"):
        return names if choice == "auto" else [], False
    if chosen := [name for name in names if choice == "required" or name == _function_name(choice)]:
        return chosen, True
    served = "auto, none, required or one of the tools" if names else "auto or none, with no tools"
    raise Refusal(f"tool_choice can be {served}, not {choice!r:.60}", "tool_choice")


def _stops(stop: str | list[Any]) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    fit = (isinstance(text, str) and 0 < len(text) <= LONGEST_STOP for text in stops)
    if len(stops) > MOST_STOPS or not all(fit):
        raise Refusal(f"stop takes {MOST_STOPS} texts of 1 to {LONGEST_STOP} characters", "stop")
    return list(map(whole_characters, stops))
