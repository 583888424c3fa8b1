"""A turn's tokens to a message, and the messages that answer it to the tokens that follow it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from fp8lora.data.chat import control
from fp8lora.data.chat.messages import Message, Messages
from fp8lora.data.chat.template import common_length, sample_call
from fp8lora.data.chat.thoughts import is_still_thinking
from fp8lora.data.encoding import Encoder
from fp8lora.episodes.calls import Call, Result
from fp8lora.episodes.response import ResponseReader

LONGEST_TOKEN = 256  # No token has so many bytes.

_END_TOKENS = 24  # Enough for a tag that opens thoughts, even a byte at a time.
_QUESTION = {"role": "user", "content": "?"}
_TURN_MARK, _ANSWER_MARK = "fp8loraturnmark", "fp8loraanswermark"


class ToolFormat:
    """With no `schemas`, whatever the model writes is text."""

    def __init__(
        self, encoder: Encoder, schemas: list[dict[str, Any]], has_user: bool = False
    ) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._template = encoder.template
        self._closing = control.any_of(self._template.turn_ends.closing)
        self._reader = None
        if names := [tool["function"]["name"] for tool in schemas]:
            [result] = _as_messages([Result(Call(names[0], {}), _ANSWER_MARK)])
            self._check_shows(result, {"tools": schemas}, "a tool's result", "tools")
            self._reader = ResponseReader(encoder, names, self._writes_bare_strings(schemas))
        if has_user:
            message = {"role": "user", "content": _ANSWER_MARK}
            self._check_shows(message, {}, "the user's next message", "several turns")

    def _writes_bare_strings(self, schemas: list[dict[str, Any]]) -> bool:
        """Whether the string "12" and the number 12 look the same in a call."""
        name = schemas[0]["function"]["name"]
        turns = (sample_call({"n": n}, name) for n in ("12", 12))
        with suppress(Exception):  # It may take nothing but strings.
            return len({self._render([_QUESTION, turn], {"tools": schemas}) for turn in turns}) == 1
        return False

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
        text = whole_characters(self._text_after(messages, variables))
        ids = self._encode(text)
        if turn[-1] not in self._encoder.stop_token_ids:  # A stop string ended it.
            return ids
        closing = self._closing.match(text)
        assert closing  # The text starts with one.
        tag = self._encode(closing[0])
        # Gemma 4's also opens the result, which needs it even if the turn ended in another.
        opens_result = text[closing.end() :][:1].isalpha()
        return ids if opens_result and turn[-1:] != tag else ids[len(tag) :]

    def call_opening(self, names: list[str], variables: Mapping[str, Any]) -> list[int]:
        """The tokens with which a turn starts that calls any of `names`."""
        prompt = self._render([_QUESTION], variables, add_generation_prompt=True)
        turns: list[list[int]] = []
        # The last name is none of them, so the model is left to choose where it has a choice.
        for name in [names[0], names[0], *["?"] * (len(names) > 1)]:
            arguments = {} if turns else {"key": _TURN_MARK}
            text = self._render([_QUESTION, sample_call(arguments, name)], variables)
            start = common_length(prompt, text)
            if start < len(prompt):  # They part within a tag, such as one for empty thoughts.
                start = text.rfind("<", 0, start + 1)
            turns.append(self._encode(text[start:]))
        whole, stops = turns[1], self._encoder.stop_token_ids
        end = next((place for place, token in enumerate(whole) if token in stops), len(whole))
        _, calls = self.read(self._encode(prompt), whole[: end + 1], variables)
        if [call.name for call in calls] != names[:1] or not (length := common_length(*turns)):
            raise ValueError(f"{self._template.name} has no fixed start for one")
        return whole[:length]

    def shortened(self, result: Result, most_tokens: int) -> Result:
        """With a note in place of whatever is over the limit."""
        # A huge result is never tokenized whole.
        head = whole_characters(result.text[: LONGEST_TOKEN * (most_tokens + 1)])
        ids = self._encode(self._template.quoting.data(head))
        if len(ids) <= most_tokens and len(head) == len(result.text):
            return result
        kept = self._tokenizer.decode(ids[:most_tokens])
        text = f"{kept} [cut from {len(result.text)} characters]"
        return Result(result.call, text, result.failure or "too_long")

    def _text_after(self, answers: Messages, variables: Mapping[str, Any]) -> str:
        """From the tag that closes the model's turn, through the next generation prompt."""
        first, turn = answers[0], {"role": "assistant", "content": _TURN_MARK}
        if first["role"] == "tool":
            turn = sample_call({"key": _TURN_MARK}, first["name"], first["tool_call_id"])
        text = self._render([_QUESTION, turn, *answers], variables, add_generation_prompt=True)
        rest = text.partition(_TURN_MARK)[2]
        if not (closing := self._closing.search(rest)):
            raise ValueError("no tag closes the model's turn")
        return rest[closing.start() :]

    def _render(self, messages: Messages, variables: Mapping[str, Any], **options: bool) -> str:
        template = self._template
        shown = [template.quoting.message(template.fitted(message)) for message in messages]
        return template.render(shown, variables, **options)

    def _encode(self, text: str) -> list[int]:
        return control.encode(self._tokenizer, text)


def is_left_thinking(tokenizer: Any, before: list[int], turn: str) -> bool:
    """`turn` was decoded with its special tokens, which the tags around thoughts may be."""
    return is_still_thinking(tokenizer.decode(before[-_END_TOKENS:]), turn)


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


def whole_characters(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
