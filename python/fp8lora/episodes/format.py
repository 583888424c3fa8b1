"""A turn's tokens to a message, and the messages that answer it to the tokens that follow it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8lora.data.chat import control
from fp8lora.data.chat.messages import Message, Messages
from fp8lora.data.encoding import Encoder
from fp8lora.episodes.calls import Call, Result
from fp8lora.episodes.response import ResponseReader

_TURN_MARK, _ANSWER_MARK = "fp8loraturnmark", "fp8loraanswermark"


class ToolFormat:
    """With no `schemas`, whatever the model writes is text."""

    def __init__(self, encoder: Encoder, schemas: list[dict[str, Any]]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._template = encoder.template
        self._closing = control.any_of(self._template.turn_ends.closing)
        self._reader = None
        if names := [tool["function"]["name"] for tool in schemas]:
            [result] = _as_messages([Result(Call(names[0], {}), _ANSWER_MARK)])
            self._check_shows(result, {"tools": schemas}, "a tool's result", "tools")
            self._reader = ResponseReader(encoder, names)

    def check_user_turns(self) -> None:
        message = {"role": "user", "content": _ANSWER_MARK}
        self._check_shows(message, {}, "the user's next message", "several turns")

    def _check_shows(
        self, message: Message, variables: Mapping[str, Any], what: str, feature: str
    ) -> None:
        try:
            is_shown = _ANSWER_MARK in self._text_after([message], variables)
            reason = f"leaves {what} out"
        except Exception as error:  # A template is a program, and raises what it likes.
            is_shown, reason = False, f"cannot write {what} ({error})"
        if not is_shown:
            raise ValueError(f"{self._template.name} {reason}: use one that supports {feature}")

    def read(
        self, before: list[int], turn: list[int], variables: Mapping[str, Any]
    ) -> tuple[Message, list[Call]]:
        """The assistant's message, and the calls in it. Only the end of `before` is looked at."""
        if self._reader is None:
            return {"role": "assistant", "content": self._encoder.decode([turn])[0]}, []
        return self._reader.read(before, turn, variables.get("tools"))

    def tokens_after(
        self, turn: list[int], results: Sequence[Result], variables: Mapping[str, Any]
    ) -> list[int]:
        return self.tokens_between(turn, _as_messages(results), variables)

    def tokens_between(
        self, turn: list[int], messages: Messages, variables: Mapping[str, Any]
    ) -> list[int]:
        """All that comes between a turn's last token and the first of the model's next.

        It is cut out of a stand-in conversation, so a template may rewrite earlier turns freely.
        """
        text = _whole_characters(self._text_after(messages, variables))
        ids = self._encode(text)
        if turn[-1] not in self._encoder.stop_token_ids:  # A stop string ended it.
            return ids
        closing = self._closing.match(text)
        assert closing  # The text starts with one.
        tag = self._encode(closing[0])
        # Gemma 4's also opens the result, which needs it even if the turn ended in another.
        opens_result = text[closing.end() :][:1].isalpha()
        return ids if opens_result and turn[-1:] != tag else ids[len(tag) :]

    def shortened(self, result: Result, most_tokens: int) -> Result:
        """With a note in place of whatever is over the limit."""
        # No token is this long, and so a huge result is never tokenized whole.
        head = _whole_characters(result.text[: 256 * (most_tokens + 1)])
        ids = self._encode(self._template.quoting.data(head))
        if len(ids) <= most_tokens and len(head) == len(result.text):
            return result
        kept = self._tokenizer.decode(ids[:most_tokens])
        text = f"{kept} [cut from {len(result.text)} characters]"
        return Result(result.call, text, result.failure or "too_long")

    def _text_after(self, answers: Messages, variables: Mapping[str, Any]) -> str:
        """From the tag that closes the model's turn, through the next generation prompt."""
        turn: Message = {"role": "assistant", "content": _TURN_MARK}
        if answers[0]["role"] == "tool":
            function = {"name": answers[0]["name"], "arguments": {"key": _TURN_MARK}}
            call = {"type": "function", "id": answers[0]["tool_call_id"], "function": function}
            turn |= {"content": "", "tool_calls": [call]}
        messages, template = [{"role": "user", "content": "?"}, turn, *answers], self._template
        shown = [template.quoting.message(template.fitted(message)) for message in messages]
        text = template.render(shown, variables, add_generation_prompt=True)
        rest = text.partition(_TURN_MARK)[2]
        if not (closing := self._closing.search(rest)):
            raise ValueError("no tag closes the model's turn")
        return rest[closing.start() :]

    def _encode(self, text: str) -> list[int]:
        return control.encode(self._tokenizer, text)


def _as_messages(results: Sequence[Result]) -> Messages:
    return [
        {
            "role": "tool",
            "name": call.name,
            "tool_call_id": call.id or f"call{number:05}",
            "content": text,
        }
        for number, (call, text, _) in enumerate(results, start=1)
    ]


def _whole_characters(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
