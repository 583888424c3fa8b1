"""Reads a turn's text, thoughts and calls. Whatever sets out to be a call is never an answer."""

import copy
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import regex
from transformers.utils.chat_parsing.content_parsers import parse_content
from transformers.utils.chat_parsing.response_templates import load_response_template

from fp8lora.data.chat.control import SEAM, any_of
from fp8lora.data.chat.messages import Message
from fp8lora.data.chat.thoughts import with_think_tags, without_thoughts
from fp8lora.data.encoding import Encoder
from fp8lora.data.files.literals import parse_literal
from fp8lora.data.rows import MAX_NESTING
from fp8lora.episodes.calls import NO_NAME, Call
from fp8lora.guards.nesting import map_texts, nests_deeper_than

_HEADER_TOKENS = 32  # A first guess at how far back a turn's header starts.
_OUTSIDE = "outside"
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]"""
_PYTHON_ARGUMENT = r"n='\',)'"
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
_TEMPLATE_ADVICE = (
    "Set tokenizer.response_template, as transformers' page on response parsing describes"
)
# The usual patterns fit what chat templates write, and miss some of what models write. A pattern is
# known by a sample that it matches whole, however it is worded. USUAL stands for that pattern.
_AMENDMENTS = {
    # Only the line breaks around an XML value are the format's. An indent is the value's.
    "<parameter=n>\n7\n</parameter>": (
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>"
    ),
    # Llama 3.1 may put a call between <|python_tag|> and <|eom_id|>.
    '{"name": "f", "parameters": ': (
        r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",'
        r'\s*"parameters":\s*|USUAL'
    ),
    "}<|eot_id|>": r"\}\s*<\|eo[tm]_id\|>\s*|USUAL",
    "<|eot_id|>": r"<\|eom_id\|>\s*|USUAL",
    # A comma parts LFM2's calls only inside their tags. Elsewhere, ", f(3)" is prose.
    "<|tool_call_start|>[f(": r"(?:(?!,)|(?<=<\|tool_call_start\|>.*\)))USUAL",
    # Its strings may be in either kind of quotes, and may hold what looks like the next call.
    _PYTHON_ARGUMENT: rf"(?P<key>\w+)=(?P<value>{_STRING})|USUAL",
    ")]<|tool_call_end|>": f"(?:{_STRING})(*SKIP)(*FAIL)|USUAL",
    # Gemma 4's tools may have any name that OpenAI's and MCP's do.
    "<|tool_call>call:f": r"<\|tool_call>call:(?P<name>[\w.-]+)|USUAL",
    # gpt-oss may name the channel before the tool.
    "to=functions.f<|channel|>commentary json<|message|>": (
        r"to=functions\.(?P<name>[^\s<]+)(?:<\|channel\|>commentary)?\s*(?:<\|constrain\|>)?json"
        r"<\|message\|>|USUAL"
    ),
}


class ResponseReader:
    """Where a format `has_bare_strings`, only a tool's schema can tell "12" from 12."""

    def __init__(self, encoder: Encoder, names: list[str], has_bare_strings: bool) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        load_response_template(usual := _response_template(self._tokenizer))  # It names any fault.
        template = _amended(usual)
        arguments = template["fields"].get("tool_calls", {}).get("content_args", {})
        pattern, self._quotes = arguments.get("tag_pattern"), arguments.get("string_delims")
        self._argument = pattern and regex.compile(pattern, regex.DOTALL)
        self._value_parser = arguments.get("value_parser", {})
        is_json = self._value_parser.get("name") == "json"
        self._is_python = is_json and bool(pattern and self._argument.fullmatch(_PYTHON_ARGUMENT))
        self._types_texts = has_bare_strings or self._is_python
        self._guesses = is_json and has_bare_strings and not self._is_python
        if is_json and self._types_texts:  # transformers types by the schema only what is text.
            arguments["value_parser"] = {"name": "text", "args": {"strip": False}}
        self._template = load_response_template(template)
        self._outline = load_response_template(_outline(template))
        self._decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        self._quoted, added = encoder.template.quoting.data, self._tokenizer.get_added_vocab()
        self._tags = {number: tag for tag, number in added.items() if self._quoted(tag) != tag}
        self._any_tag = any_of(self._tags.values())
        self._sign_of_call = _sign_of_call(names, encoder.template.call_tags)

    def read(self, before: list[int], turn: list[int], tools: Any) -> tuple[Message, list[Call]]:
        text = self._decode(turn)
        parse = partial(self._tokenizer.parse_response, prefix=self._from_header(before))
        end = self._decode(turn[-1:]) if turn[-1] in self._encoder.stop_token_ids else ""
        try:
            outline = parse(shown := self._with_seams(turn, text), self._outline)
            self._check(_without_seams(outline), end)
            shown = _with_nulls(shown, outline, self._quotes) if self._quotes else shown
            message = _without_seams(parse(shown, self._template, tools=tools))
            calls = [_call(call) for call in message.get("tool_calls") or ()]
            for call in calls if self._types_texts else ():
                call.arguments.update(self._python_values(call) if self._is_python else {})
                call.arguments.update(self._literals(call, tools))
            if nests_deeper_than(message, MAX_NESTING):
                raise ValueError("it is nested too deeply")
        except Exception as error:  # Which kind depends on the parser that the template names.
            message, flaw = {"malformed_call": text}, _without_seams(str(error))
            calls = [Call(NO_NAME, {}, flaw=flaw.partition("\n")[0][:200])]
        if isinstance(content := message.get("content") or "", str):
            content = with_think_tags(content.removesuffix(end))
        return {"role": "assistant", **message, "content": content}, calls

    def _with_seams(self, turn: list[int], text: str) -> str:
        """A tag that the model spelled out with other tokens gets one, and so stays text.

        Given ids, transformers would go through every added token for each turn.
        """
        starts = [place for place, token in enumerate(turn) if token in self._tags]
        if len(self._any_tag.findall(text)) <= len(starts):
            return text
        pieces = []
        for start, end in pairwise(sorted({0, *starts, len(turn)})):
            tag = self._tags.get(turn[start], "")
            pieces += [tag, self._quoted(self._decode(turn[start:end]).removeprefix(tag))]
        return "".join(pieces)

    def _python_values(self, call: Call) -> Iterator[tuple[str, Any]]:
        """The format's own parser garbles Python's words, escapes and quotes, so it comes last."""
        for key, text in list(call.arguments.items()):
            if isinstance(text, str):
                if (value := _json_literal(text)) is None and text.strip() != "None":
                    value = parse_content(text, "json", self._value_parser["args"])
                yield key, value

    def _literals(self, call: Call, tools: Any) -> Iterator[tuple[str, Any]]:
        """The arguments that are still text, and are not meant to be, as Python's lists are."""
        functions = (tool["function"] for tool in tools or ())
        schema = next((f.get("parameters") for f in functions if f["name"] == call.name), None)
        for key, text in list(call.arguments.items()):
            types = _types(_at(schema, "properties", key), schema)
            if isinstance(text, str) and (types - {"string", "null"} if types else self._guesses):
                value = _json_literal(text)
                fitting = _JSON_TYPES.get(type(value), set())
                if fitting & types or (fitting and not types):
                    yield key, value

    def _from_header(self, before: list[int]) -> str:
        """Enough of the end to hold the turn's header. The parser would decode all of it."""
        count, header = _HEADER_TOKENS, self._template.start_anchor_re
        while not header.search(text := self._decode(before[-count:])):
            if count >= len(before):
                return ""
            count *= 4
        return text

    def _check(self, outline: Mapping[str, list[str]], end: str) -> None:
        """The parser takes a call that it does not recognize for text, and skips bad arguments."""
        for body in outline.get("tool_calls", ()) if self._argument else ():
            if end and body.endswith(end):
                raise ValueError("it is never closed")
            if rest := self._argument.sub("", body).replace("</function>", "").strip(", \t\r\n"):
                raise ValueError(f"{rest!r:.60} is not an argument in the form that was described")
        text = "".join([*outline.get("content", ()), *outline.get(_OUTSIDE, ())])
        if self._sign_of_call.search(without_thoughts(text)):
            raise ValueError("it is not in the form that was described")


def _without_seams(value: Any) -> Any:
    return map_texts(lambda text: text.replace(SEAM, ""), value)


def _json_literal(text: str) -> Any:
    """None unless JSON can hold it, as the run's logs must."""
    try:
        return json.loads(json.dumps(parse_literal(text), allow_nan=False))
    except (TypeError, ValueError):
        return None


def _at(schema: Any, *path: str) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def _types(part: Any, whole: Any, depth: int = 4) -> set[str]:
    """The types that a part of a JSON schema names."""
    if not (depth and isinstance(part, Mapping)):
        return set()
    inner = [*part.get("anyOf", ()), *part.get("oneOf", ()), *part.get("allOf", ())]
    if reference := part.get("$ref"):
        inner.append(_at(whole, *reference.split("/")[1:]))
    own = part.get("type", ())
    types = {own} if isinstance(own, str) else set(own)
    if any(isinstance(value, str) for value in [part.get("const"), *part.get("enum", ())]):
        types.add("string")
    return (types - {"any"}).union(*(_types(each, whole, depth - 1) for each in inner))


def _sign_of_call(names: list[str], tags: set[str]) -> re.Pattern[str]:
    """The template's own tags, or a call in a form that a model knows from elsewhere."""
    tool = f"(?:{any_of(names).pattern})"
    forms = (
        rf"""["']name["']\s*:\s*["']{tool}["']""",
        rf"""(?:{tool}|"name": "\w+)["']\W{{0,8}}(?:arguments|parameters)["']""",
        f"<function={tool}",
    )
    return re.compile("|".join([*forms, any_of(tags).pattern]))


def _with_nulls(text: str, outline: Mapping[str, list[str]], quotes: list[list[str]]) -> str:
    """Gemma 4's JSON has `quotes` of its own, and its first templates write null as None."""
    # A string that is never closed runs to the end, or else each later quote would scan again.
    own = "|".join(rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)" for start, end in quotes)
    bare_none = rf'(?s)(?:{own}|"(?:[^"\\]|\\.)*+"?)(*SKIP)(*FAIL)|None\b(?<=[:,\[]\s*None)(?!\s*:)'
    for body in outline.get("tool_calls", ()):
        if (mended := regex.sub(bare_none, "null", body)) != body:
            text = mended.join(text.rsplit(body, 1))  # Thoughts may quote it first.
    return text


def _call(parsed: Any) -> Call:
    function = parsed.get("function", parsed) if isinstance(parsed, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if function is None or not isinstance(name, str) or name.startswith("{"):
        raise ValueError("it has no name")
    if "arguments" not in function and function.keys() - {"name", "type", "id"}:
        raise ValueError('its arguments are not under "arguments"')
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        raise ValueError("its arguments are not an object")
    own_id = parsed.get("id")
    return Call(name[:256], arguments, own_id if isinstance(own_id, str) else None)


def _response_template(tokenizer: Any) -> Any:
    if own := getattr(tokenizer, "response_template", None):
        return own
    problem = "the tokenizer has no response_template, which says how to read the model's calls"
    if importlib.util.find_spec("trl") is None:
        raise ValueError(
            f"{problem}. TRL has one for most models: pip install 'fp8lora[tools]'. "
            f"Or else: {_TEMPLATE_ADVICE}"
        )
    from trl.chat_template_utils import add_response_schema

    try:
        return add_response_schema(copy.copy(tokenizer)).response_template
    except ValueError:
        raise ValueError(
            f"{problem}, and TRL has none for its chat template. {_TEMPLATE_ADVICE}"
        ) from None


def _amended(part: Any, key: str = "") -> Any:
    """A response template, or the part of one under `key`."""
    if isinstance(part, dict):
        part = dict(part)
        for side in part.keys() & {"open", "close"} if key in ("content", "tool_calls") else ():
            texts = part.pop(side)
            part[f"{side}_pattern"] = any_of([texts] if isinstance(texts, str) else texts).pattern
        part = {name: _amended(value, name) for name, value in part.items()}
        if key == "value_parser":
            part["args"] = {"strip": False, **part.get("args", {})}
    elif key == "open_pattern" and (found := regex.match(part, "a</think>")) and not found[0]:
        # It looks ahead for the thoughts' end. If there is none, it must not try at each character.
        return rf"\G(?:{part})"
    elif key.endswith("_pattern"):
        for sample, amended in _AMENDMENTS.items():
            if regex.fullmatch(part, sample, regex.DOTALL):
                return amended.replace("USUAL", f"(?:{part})")
    return part


def _outline(template: dict[str, Any]) -> dict[str, Any]:
    """A template that divides a turn as `template` does, and gives each piece as it was written."""
    verbatim = {"content_args": {"strip": False}, "repeats": True, "transform": "{content}"}
    fields = {
        name: {key: value for key, value in field.items() if key.startswith(("open", "close"))}
        for name, field in template["fields"].items()
    }
    if all(field.keys() & {"open", "open_pattern"} for field in fields.values()):
        fields[_OUTSIDE] = {}
    return template | {"defaults": {}, "fields": {n: f | verbatim for n, f in fields.items()}}
