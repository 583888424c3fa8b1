"""What a row holds for a chat template, checked and in one form."""

import json
from collections.abc import Iterable, Mapping
from typing import Any
from unicodedata import normalize

from fp8lora.data.chat import sharegpt
from fp8lora.data.chat.weights import is_taught, without_weight
from fp8lora.data.rows import Row, RowWarnings, is_chat, is_gap, is_list_of, system_text

Message = dict[str, Any]
Messages = list[Message]

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")

_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_TEXT_PARTS = ("text", "input_text", "output_text")
# A template may have a name of its own for a result, so `ChatTemplate.fitted` decides on that.
_ROLES = {name: role for name, role in sharegpt.ROLES.items() if role != "tool"}
_SCHEMA_NAMES = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's, MCP's.
# These are arguments of `apply_chat_template` that decide what it returns, not what it writes.
_NOT_VARIABLES = (
    *("conversation", "messages", "tokenize", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)


def read_messages(row: Row, column: str, skip: int = 0) -> Messages:
    """Each message's content is text, or a tool's structured result, or absent beside a call."""
    value = row.require(column)
    if not isinstance(value, list):
        raise row.error(f"{column!r} is {value!r:.60}, where text or chat messages belong")
    messages = []
    for number, message in enumerate(value[skip:], start=skip + 1):
        try:
            messages.append(_message(message))
        except ValueError as error:
            raise row.error(f"message {number} of {column!r} {error}") from None
    if column == "messages" and (text := system_text(row)) and not _has_system(messages):
        messages.insert(0, {"role": "system", "content": text})
    return messages


def _has_system(messages: Messages) -> bool:
    return any(message["role"] in ("system", "developer") for message in messages[:1])


def as_chats(rows: Iterable[Row], system_prompt: str | None = None) -> list[Row]:
    """Copies in which a prompt of text is a user's turn, after any system prompt."""
    chats, warn = [Row(row, row.origin) for row in rows], RowWarnings()
    for row in chats:
        if isinstance(row.get("prompt"), str):
            row["prompt"] = [{"role": "user", "content": row.require("prompt")}]
        if system_prompt:
            _add_system_prompt(row, system_prompt, warn)
    return chats


def _add_system_prompt(row: Row, text: str, warn: RowWarnings) -> None:
    column = next((name for name in ("prompt", "messages") if is_chat(row.get(name))), None)
    if column is None:
        raise row.error("a system prompt needs a 'prompt' of text or messages, or 'messages'")
    if _has_system(read_messages(row, column)):
        warn(row, "the row keeps its own system message, and is not given the system prompt")
    else:
        row[column] = [{"role": "system", "content": text}, *row[column]]


def thought_of(message: Mapping[str, Any]) -> str:
    return next(filter(None, map(message.get, THOUGHT_KEYS)), "")


def tool_call(id_: str, name: str, arguments: Any) -> Message:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def is_parts(value: Any) -> bool:
    """Whether a tool's result is a message's parts. Records that resemble them are not."""
    return is_list_of(value, _is_part)


def text_of(content: str | list[Any]) -> str:
    """Raises a `ValueError` for a part that is not text."""
    return content if isinstance(content, str) else _joined(content)["content"]


def continued(prompt: Messages, reply: Messages) -> Messages:
    """A prompt that ends in the assistant's turn began the reply's first message."""
    begun, rest = prompt[-1], reply[0]
    if not (begun["role"] == rest["role"] == "assistant") or begun.get("tool_calls"):
        return prompt + reply
    texts = {
        key: begun.get(key, "") + rest.get(key, "")
        for key in ("content", *THOUGHT_KEYS)
        if key in begun or key in rest
    }
    return [*prompt[:-1], without_weight(begun) | rest | texts, *reply[1:]]


def read_variables(row: Row, warn: RowWarnings) -> dict[str, Any]:
    """The row's own `tools`, `documents` and `chat_template_kwargs`."""
    variables: dict[str, Any] = {}
    if not _is_blank(tools := row.get("tools")):
        if is_list_of(tools, lambda tool: isinstance(tool, Mapping) or callable(tool)):
            variables["tools"] = tools
        elif is_list_of(tools, lambda tool: isinstance(tool, str)):
            warn(row, "'tools' holds names, not JSON schemas, so the chat template is not given it")
        else:
            raise row.error(f"'tools' must be a list of JSON schemas, not {tools!r:.60}")
    # In any other form, it is a column for the reward functions.
    if is_list_of(row.get("documents"), lambda document: isinstance(document, Mapping)):
        variables["documents"] = row["documents"]
    if not _is_blank(own := row.get("chat_template_kwargs")):
        if not isinstance(own, Mapping):
            raise row.error(f"'chat_template_kwargs' must be a mapping, not {own!r:.60}")
        if reserved := [name for name in own if name in _NOT_VARIABLES]:
            raise row.error(f"'chat_template_kwargs' cannot set {reserved[0]!r}")
        variables |= own
    if isinstance(variables.get("tools"), list):
        variables["tools"] = [_wrapped_schema(tool) for tool in variables["tools"]]
    return variables


def check_text_only(row: Row, warn: RowWarnings) -> None:
    for column in _MEDIA_KEYS:
        if _is_blank(value := row.get(column)):
            continue
        if not isinstance(value, str):
            raise row.error(
                f"fp8lora trains on text only, and the row has {column!r}. Remove or rename that "
                "column to train without it"
            )
        warn(row, f"the model is not shown {column!r}: fp8lora trains on text only")


def _message(value: Any) -> Message:
    parts: Any = value.items() if isinstance(value, Mapping) else ()
    message = {key: part for key, part in parts if not is_gap(part)}
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = [message.pop("function_call")]
    has_role = isinstance(message.get("role"), str) and message["role"]
    if not has_role or ("content" not in message and not message.get("tool_calls")):
        raise ValueError(f"needs a 'role' and a 'content': {value!r:.80}")
    role = normalize("NFKC", value["role"]).strip(" .:").lower()
    message["role"] = _ROLES.get(role, role)
    if media := [key for key in _MEDIA_KEYS if key in message and not _is_blank(message[key])]:
        raise ValueError(f"has {media[0]!r}, and fp8lora trains on text only")
    # Some templates ask only whether the key is there.
    if _is_blank(calls := message.pop("tool_calls", None)):
        pass
    elif is_list_of(calls, _is_call):
        message["tool_calls"] = [_wrapped_call(call) for call in calls]
    else:
        raise ValueError(f"needs 'tool_calls' that each name a function, not {calls!r:.60}")
    if not all(isinstance(message.get(key, ""), str) for key in THOUGHT_KEYS):
        raise ValueError("has thoughts that are not text")

    content = message.get("content", "")
    parts = content if message["role"] == "assistant" and isinstance(content, list) else []
    if is_taught(message) and any(isinstance(p, Mapping) and not is_taught(p) for p in parts):
        raise ValueError("has a part that is switched off. Only a whole message can be")
    is_result = message["role"] not in ("system", "developer", "user", "assistant")
    if isinstance(content, int | float):
        message["content"] = json.dumps(content)
    elif isinstance(content, list) and (not is_result or is_parts(content)):
        message |= _joined(content)
    elif not isinstance(content, str) and not is_result:
        message |= _joined([content])
    return message


def _joined(parts: list[Any]) -> Message:
    """Most templates print a list of parts as Python would, or not at all."""
    texts, thoughts = [], []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
        if kind == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        elif kind not in _TEXT_PARTS:
            raise ValueError(f"has a part of type {kind!r:.40}, and fp8lora trains on text only")
        elif not (isinstance(part, Mapping) and isinstance(part.get("text"), str)) or (
            "type" not in part and len(without_weight(part)) > 1  # A record, and no part.
        ):
            raise ValueError(f"has content that is not text: {part!r:.60}")
        else:
            texts.append(part["text"])
    thought = {"reasoning_content": "".join(thoughts)} if thoughts else {}
    return {"content": "".join(texts), **thought}


def _wrapped_schema(tool: Any) -> Any:
    """Templates expect a function's schema inside an object that says that it is one."""
    if not isinstance(tool, Mapping) or "function" in tool or "name" not in tool:
        return tool
    function = {_SCHEMA_NAMES.get(key, key): part for key, part in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _wrapped_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    if "function" in call:
        return call
    function = {key: part for key, part in call.items() if key not in ("type", "id")}
    return {
        "type": "function",
        **({"id": call["id"]} if "id" in call else {}),
        "function": function,
    }


def _is_part(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    kind = str(value.get("type"))
    keys = {key for key, part in value.items() if not _is_blank(part)} - {"type", "cache_control"}
    if kind in _TEXT_PARTS:
        return keys <= {"text", "annotations"} and isinstance(value.get("text"), str)
    payload = {kind, "data", "mimeType", "source" if isinstance(value.get("source"), dict) else ""}
    return any(key in kind for key in _MEDIA_KEYS) and keys <= payload


def _is_call(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    return value is None or (isinstance(value, list | dict) and not value)
