"""A turn's tokens to a message, and tools' results to the tokens that follow that turn."""

import copy
import importlib.util
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from fp8lora.data.chat.messages import Message
from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import MAX_NESTING
from fp8lora.episodes.calls import NO_NAME, Call, Result
from fp8lora.guards.nesting import nests_deeper_than

_CALL_MARK = "fp8loracallmark"
_SEAM = "fp8loraseammark"
_TEMPLATE_ADVICE = (
    "Set tokenizer.response_template, as transformers' page on response parsing describes"
)


class ToolFormat:
    def __init__(self, encoder: Encoder, schemas: list[dict[str, Any]]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._template = encoder.template
        self._closing = _any_of(self._template.turn_ends.closing)
        self._control = _any_of([token for token in self._template.added_tokens if token[1:]])
        self._check_template({"tools": schemas})
        self._response_template = _response_template(self._tokenizer)
        load_response_template(self._response_template)  # Or its faults would pass for the model's.

    def _check_template(self, variables: Mapping[str, Any]) -> None:
        """Refuses a chat template that has no place for a tool's result."""
        name, text = variables["tools"][0]["function"]["name"], "fp8loraresultmark"
        try:
            is_shown = text in self._text_after([Result(Call(name, {}), text)], variables)
            reason = "leaves a tool's result out"
        except Exception as error:  # A template is a program, and raises what it likes.
            is_shown, reason = False, f"cannot write a tool's call and its result ({error})"
        if not is_shown:
            raise ValueError(f"{self._template.name} {reason}: use one that supports tools")

    def read(
        self, before: list[int], turn: list[int], variables: Mapping[str, Any]
    ) -> tuple[Message, list[Call]]:
        """The assistant's message, and the calls in it."""
        try:
            message = self._tokenizer.parse_response(
                turn, self._response_template, prefix=before, tools=variables.get("tools")
            )
            if nests_deeper_than(message, MAX_NESTING):
                raise ValueError("it is nested too deeply")
            calls = [_call(call) for call in message.get("tool_calls") or ()]
        except Exception as error:  # Which kind depends on the parser that the template names.
            message = {"content": self._encoder.decode([turn])[0]}
            calls = [Call(NO_NAME, {}, flaw=str(error).partition("\n")[0][:200])]
        content = message.get("content") or ""
        if isinstance(content, str) and turn[-1] in self._encoder.stop_token_ids:
            content = content.removesuffix(self._tokenizer.decode(turn[-1:]))
        return {"role": "assistant", **message, "content": content}, calls

    def tokens_after(
        self, turn: list[int], results: Sequence[Result], variables: Mapping[str, Any]
    ) -> list[int]:
        """All that comes between a turn's last token and the first of the model's next.

        It is cut out of a stand-in conversation, so a template may rewrite earlier turns freely.
        """
        first, *others = self._text_after(results, variables).split(_SEAM)
        ids = [token for piece in (first, *others) for token in self._encode(piece)]
        if turn[-1] not in self._encoder.stop_token_ids:  # A stop string ended it.
            return ids
        closing = self._closing.match(first)
        assert closing  # The text starts with one.
        return ids[len(self._encode(closing[0])) :]

    def shortened(self, result: Result, most_tokens: int) -> Result:
        """With a note in place of whatever is over the limit."""
        # No token is this long, and so a huge result is never tokenized whole.
        head = _whole_characters(result.text[: 256 * (most_tokens + 1)])
        ids = self._encode(head)
        if len(ids) <= most_tokens and len(head) == len(result.text):
            return result
        kept = self._tokenizer.decode(ids[:most_tokens])
        text = f"{kept} [cut from {len(result.text)} characters]"
        return Result(result.call, text, result.failure or "too_long")

    def _text_after(self, results: Sequence[Result], variables: Mapping[str, Any]) -> str:
        """From the tag that closes the calling turn, through the next generation prompt."""
        answers = [
            {
                "role": "tool",
                "name": self._inert(result.call.name),
                "tool_call_id": self._inert(result.call.id or f"call{number:05}"),
                "content": self._inert(result.text),
            }
            for number, result in enumerate(results, start=1)
        ]
        function = {"name": answers[0]["name"], "arguments": {"key": _CALL_MARK}}
        call = {"type": "function", "id": answers[0]["tool_call_id"], "function": function}
        messages: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        fitted = [self._template.fitted(message) for message in messages + answers]
        text = self._template.render(fitted, variables, add_generation_prompt=True)
        rest = text.partition(_CALL_MARK)[2]
        if not (closing := self._closing.search(rest)):
            raise ValueError("no tag closes the turn that calls it")
        return rest[closing.start() :]

    def _inert(self, text: str) -> str:
        """A tag in a result stays text, since its two parts are tokenized separately."""
        return self._control.sub(lambda m: m[0][0] + _SEAM + m[0][1:], _whole_characters(text))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _call(parsed: Any) -> Call:
    function = parsed.get("function", parsed) if isinstance(parsed, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError("it has no name")
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        raise ValueError("its arguments are not an object")
    own_id = parsed.get("id")
    return Call(function["name"][:256], arguments, own_id if isinstance(own_id, str) else None)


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


def _any_of(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _whole_characters(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
