"""A tokenizer's chat template, and what small trial conversations reveal about it.

No template is known by name. Each fact is found once, on first use, so a row costs the same
whatever it holds.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fp8lora.data.chat import control
from fp8lora.data.chat.messages import THOUGHT_KEYS, Message, Messages, thought_of, tool_call
from fp8lora.data.files.literals import parse_literal

_QUESTION, _ANSWER, _THOUGHT, _VALUE = "Qq1", "Aa2", "Tt3", "Vv4"
_CALL_ID = "call00001"  # Mistral's templates demand nine letters and digits.
_USER = {"role": "user", "content": _QUESTION}
_REPLY = {"role": "assistant", "content": _ANSWER}
_THOUGHTFUL_REPLY = _REPLY | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": _CALL_ID, "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}
_SAMPLE_VARIABLES = {
    "tools": [{"type": "function", "function": _FUNCTION}],
    "documents": [{"title": "A title", "text": "A text."}],
}
_TAG = r"<[^<>\s]+>"
_HIDDEN_THOUGHT_END = "fp8lorathoughtend"
# Llama 3.1 puts these around its calls, though its template does so only for built-in tools.
_PYTHON_TAG, _END_OF_CALL = "<|python_tag|>", "<|eom_id|>"


@dataclass(frozen=True)
class TurnEnds:
    """The tags that close an assistant's turn, as text."""

    closing: frozenset[str]
    stopping: frozenset[str]  # Those that never occur inside a turn.
    missing_after_reply: str  # What a last turn lacks, if only the next message would close it.
    missing_after_call: str


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._openings: dict[tuple[str, str], tuple[str, ...] | None] = {}
        self._is_read = {"chat_template": True}

    @property
    def name(self) -> str:
        source = getattr(self._tokenizer, "name_or_path", None)
        return f"the chat template of {source}" if source else "the tokenizer's chat template"

    def fitted(self, message: Message) -> Message:
        """The message in a form that this template can show."""
        message = dict(message)
        if message["role"] == "developer" and not self._shows_developer:
            message["role"] = "system"
        if message["role"] in ("function", "function_response") and self._shows_results:
            message["role"] = "tool"
        if "tool_calls" in message:
            message["tool_calls"] = [self._fitted_call(call) for call in message["tool_calls"]]
            if "content" not in message and self._needs_content:
                message["content"] = ""
        thought = thought_of(message)
        if thought and self._thought_keys and not any(map(message.get, self._thought_keys)):
            message[self._thought_keys[0]] = thought
        content = message.get("content", "")
        if not isinstance(content, str) and type(content) not in self._result_types:
            message["content"] = json.dumps(content, ensure_ascii=False, default=str)
        return message

    def token_ids(self, messages: Messages, **options: bool) -> list[int]:
        """Those of a conversation that is no row, and so is not checked."""
        text = self.render([self.quoting.message(message) for message in messages], {}, **options)
        return control.encode(self._tokenizer, text)

    def render(self, messages: Messages, variables: Mapping[str, Any], **options: bool) -> str:
        """The text of messages that have been through `fitted` and `quoting`."""
        variables = {**self._variables, **variables, **options}
        for name in variables.keys() & _SAMPLE_VARIABLES.keys():
            variables[name] = self.quoting.text(variables[name])
        last = messages[-1].get("content") if messages[-1]["role"] == "assistant" else None
        if not (isinstance(last, str) and "</think>" in last and self._strips_last_thought):
            return self._apply(messages, **variables)
        # That is meant for earlier turns. This one is what the model is to write.
        hidden = messages[-1] | {"content": last.replace("</think>", _HIDDEN_THOUGHT_END)}
        text = self._apply([*messages[:-1], hidden], **variables)
        return text.replace(_HIDDEN_THOUGHT_END, "</think>")

    def unused(self, variables: Mapping[str, Any]) -> list[str]:
        """Those of the row's variables, and of the run's, that the template never reads."""
        names = [*self._variables, *variables]
        self._is_read |= {name: self._reads(name) for name in names if name not in self._is_read}
        return [name for name in names if not self._is_read[name]]

    def opening(self, role: str, variables: Mapping[str, Any]) -> tuple[str, ...] | None:
        """The pieces of text between a message of `role` and the first that the model writes.

        None if the template does not show such a message.
        """
        # What tools there are does not matter here, and would make every row a new case.
        variables = {
            name: _SAMPLE_VARIABLES.get(name, value) if value else value
            for name, value in variables.items()
        }
        if (key := (role, repr(variables))) not in self._openings:
            self._openings[key] = self._find_opening(role, variables)
        return self._openings[key]

    @cached_property
    def turn_ends(self) -> TurnEnds:
        last = self._trial([_USER, _REPLY])
        between = _between(self._trial([_USER, _REPLY, _USER]), _ANSWER, _QUESTION)
        final, inner = self._tags(_between(last, _ANSWER)), self._tags(between)
        # Cohere closes a turn with two tags. Others add to the last turn, or close it differently.
        shared = final[: common_length(final, inner)]
        prompts_always = last == self._trial([_USER, _REPLY], add_generation_prompt=True)
        closing = set((shared[:1] if prompts_always else shared[-1:]) or final[:1] + inner[:1])

        called = self._trial_with_tools([_USER, self._sample_call])
        answered = self._trial_with_tools([_USER, self._sample_call, _RESULT])
        after_call, call_tags = [], self._tags(_between(called, _VALUE))
        if call_tags and not closing & set(call_tags):
            # GLM closes no turn: the model stops by writing the next one's tag.
            following = self._tags(answered.removeprefix(called))
            after_call = call_tags[-1:] if final else following[:1]
        closing.update(after_call, {_END_OF_CALL}.intersection(self._added_tokens))

        thinking = self._trial([_USER, _THOUGHTFUL_REPLY])
        stopping = closing - set(self._tags(_between(thinking, _THOUGHT, _ANSWER)))
        missing = ("", "") if final else ("".join(inner[:1]), "".join(after_call or inner[:1]))
        return TurnEnds(frozenset(closing), frozenset(stopping), *missing)

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        tokens = (
            self._tokenizer.encode(t, add_special_tokens=False) for t in self.turn_ends.stopping
        )
        return frozenset(ids[0] for ids in tokens if len(ids) == 1)

    @cached_property
    def call_tags(self) -> set[str]:
        """Tags, or the starts of tags, that the model writes only to call a tool."""
        called, replied = (
            self._trial_with_tools([_USER, message]).rpartition(_QUESTION)[2]
            for message in (self._sample_call, _THOUGHTFUL_REPLY)
        )
        name = re.search(r"<[^<>]+(?=probe)", called)  # As in <function=probe>.
        first = self._tags(called.partition("probe")[0])
        tags = {*first, *(tag for tag in self._tags(called) if tag in self._added_tokens)}
        tags = {tag for tag in tags if tag not in replied and "think" not in tag}
        return tags.union([name[0]] if name else (), {_PYTHON_TAG}.intersection(self._added_tokens))

    @cached_property
    def quoting(self) -> control.Quoting:
        added, closing, source = set(self._added_tokens), self.turn_ends.closing, self._source
        chat = _between(self._trial([_USER, _REPLY, _USER]), _QUESTION)
        between = {tag for tag in self._tags(chat) if not re.search("(?i)think|channel", tag)}
        return control.Quoting(
            ends=closing,
            between_turns=added & (between | closing),
            special=added.intersection(self.special_tokens.values()),
            markup={tag for tag in added if not tag[0].isalnum() and tag in source},
        )

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """By id. `all_special_tokens` has only those that the tokenizer's config names."""
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        return {number: token.content for number, token in added.items() if token.special}

    @property
    def _sample_call(self) -> Message:
        return self.fitted(sample_call({"key": _VALUE}))

    @property
    def _source(self) -> str:
        return str(self._variables.get("chat_template") or self._tokenizer.chat_template)

    def _reads(self, variable: str) -> bool:
        if variable in _SAMPLE_VARIABLES:
            given = self._trial([_USER], **{variable: _SAMPLE_VARIABLES[variable]})
            return given != self._trial([_USER], **{variable: None})
        return bool(re.search(rf"\b{re.escape(variable)}\b", self._source))

    def _find_opening(self, role: str, variables: Mapping[str, Any]) -> tuple[str, ...] | None:
        usual: dict[str, list[Messages]] = {"user": [[]], "assistant": [[_USER]]}
        contexts = usual.get(role, [[_USER, self._sample_call], [_USER, _REPLY], []])
        message = _RESULT | {"role": role} if role not in usual else {"role": role}
        contents: list[Any] = ["1", "2", {"key": 3}] if role == "tool" else ["1", "2"]
        options = {"add_generation_prompt": True, **variables}
        for context in contexts:
            chats = ([*context, self.fitted(message | {"content": c})] for c in contents)
            texts = {self._trial(chat, **options) for chat in chats} - {""}
            if len(texts) > 1:
                text, shared = min(texts), common_length(*(text[::-1] for text in texts))
                return tuple(self._pieces(text[len(text) - shared :]))
        return None

    def _fitted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Arguments come as an object or, as in OpenAI's API, as JSON. Few templates take both."""
        function = call["function"]
        arguments = function.get("arguments", {})
        if self._argument_types == {dict} and isinstance(arguments, str):
            parsed = parse_literal(arguments.strip() or "{}")
            arguments = parsed if isinstance(parsed, dict) else arguments
        elif self._argument_types == {str} and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": {**function, "arguments": arguments}}

    @cached_property
    def _argument_types(self) -> set[type]:
        """Those that come out neither quoted twice nor as Python prints them."""
        forms = {"key": _VALUE}, json.dumps({"key": _VALUE})
        texts = {type(form): self._trial_with_tools([_USER, sample_call(form)]) for form in forms}
        faults = (f'\\"{_VALUE}', "{'key'")
        return {
            kind
            for kind, text in texts.items()
            if _VALUE in text and not any(fault in text for fault in faults)
        }

    @cached_property
    def _thought_keys(self) -> list[str]:
        """The names under which it finds a reply's thoughts."""
        return [k for k in THOUGHT_KEYS if _THOUGHT in self._trial([_USER, _REPLY | {k: _THOUGHT}])]

    @cached_property
    def _shows_developer(self) -> bool:
        """OpenAI's newer name for the system's role."""
        return _VALUE in self._trial([{"role": "developer", "content": _VALUE}, _USER])

    @cached_property
    def _shows_results(self) -> bool:
        return _ANSWER in self._trial_with_tools([_USER, self._sample_call, _RESULT])

    @cached_property
    def _needs_content(self) -> bool:
        """Beside a tool call. Without it, some templates fail, and some leave the turn open."""
        message = self._sample_call
        bare = {key: value for key, value in message.items() if key != "content"}
        full_text, text = (self._trial_with_tools([_USER, m]) for m in (message, bare))
        return not text or self._tags(text)[-1:] != self._tags(full_text)[-1:]

    @cached_property
    def _result_types(self) -> set[type]:
        """Those besides text that come out whole. Some templates take any list for parts."""
        record, call = {"type": "text", "text": "?", "key": _ANSWER}, self.fitted(sample_call({}))
        texts = {
            type(form): self._trial_with_tools([_USER, call, _RESULT | {"content": form}])
            for form in (record, [record])
        }
        return {kind for kind, text in texts.items() if _ANSWER in text and "'key'" not in text}

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some vision models take nothing but a list of parts."""
        try:
            return _QUESTION not in self._apply_as_is([_USER])
        except Exception:
            return True

    @cached_property
    def _strips_last_thought(self) -> bool:
        """Whether thoughts are cut out of the reply, and no empty tags put in their place."""
        text = self._trial([_USER, _REPLY | {"content": f"<think>{_THOUGHT}</think>{_ANSWER}"}])
        reply = _between(text, _QUESTION)
        return _ANSWER in reply and _THOUGHT not in reply and "think>" not in reply

    def _apply(self, messages: Messages, /, **options: Any) -> str:
        if self._needs_parts:
            messages = [
                message | {"content": [{"type": "text", "text": message.get("content", "")}]}
                for message in messages
            ]
        return self._apply_as_is(messages, **options)

    def _apply_as_is(self, messages: Messages, /, **options: Any) -> str:
        options = {**self._variables, **options, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options)

    def _trial(self, messages: Messages, /, **options: Any) -> str:
        """Empty if the template refuses. It is a program, and raises what it likes."""
        try:
            return self._apply(messages, **options)
        except Exception:
            return ""

    def _trial_with_tools(self, messages: Messages) -> str:
        return self._trial(messages, tools=_SAMPLE_VARIABLES["tools"])

    @cached_property
    def _added_tokens(self) -> list[str]:
        tokens: dict[str, int] = getattr(self._tokenizer, "get_added_vocab", dict)()
        return sorted((token for token in tokens if token.strip()[1:]), key=len, reverse=True)

    def _tag_pattern(self, text: str) -> str:
        return "|".join([*(re.escape(t) for t in self._added_tokens if t in text), _TAG])

    def _tags(self, text: str) -> list[str]:
        return re.findall(self._tag_pattern(text), text)

    def _pieces(self, text: str) -> list[str]:
        """Tags, words and single characters: `<think>` has nothing in common with `<tool_call>`."""
        return re.findall(rf"{self._tag_pattern(text)}|\w+|.", text, re.DOTALL)


def common_length(*sequences: Sequence[Any]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, items in columns if len(set(items)) > 1), min(map(len, sequences)))


def sample_call(arguments: Any, name: str = "probe", id_: str = _CALL_ID) -> Message:
    """The assistant's turn in a trial conversation."""
    return {"role": "assistant", "content": "", "tool_calls": [tool_call(id_, name, arguments)]}


def _between(text: str, first: str, second: str | None = None) -> str:
    rest = text.partition(first)[2]
    return rest.partition(second)[0] if second else rest
