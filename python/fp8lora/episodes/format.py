"""A turn's tokens to a message, and tools' results to the tokens that follow that turn."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8lora.data.chat import control
from fp8lora.data.chat.messages import Message
from fp8lora.data.encoding import Encoder
from fp8lora.episodes.calls import Call, Result
from fp8lora.episodes.response import ResponseReader

_CALL_MARK = "fp8loracallmark"


class ToolFormat:
    def __init__(self, encoder: Encoder, schemas: list[dict[str, Any]]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._template = encoder.template
        self._closing = control.any_of(self._template.turn_ends.closing)
        self._check_template({"tools": schemas})
        self._reader = ResponseReader(encoder, [tool["function"]["name"] for tool in schemas])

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
        """The assistant's message, and the calls in it. Only the end of `before` is looked at."""
        return self._reader.read(before, turn, variables.get("tools"))

    def tokens_after(
        self, turn: list[int], results: Sequence[Result], variables: Mapping[str, Any]
    ) -> list[int]:
        """All that comes between a turn's last token and the first of the model's next.

        It is cut out of a stand-in conversation, so a template may rewrite earlier turns freely.
        """
        text = self._text_after(results, variables)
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

    def _text_after(self, results: Sequence[Result], variables: Mapping[str, Any]) -> str:
        """From the tag that closes the calling turn, through the next generation prompt."""
        answers = [
            {
                "role": "tool",
                "name": _whole_characters(result.call.name),
                "tool_call_id": _whole_characters(result.call.id or f"call{number:05}"),
                "content": _whole_characters(result.text),
            }
            for number, result in enumerate(results, start=1)
        ]
        function = {"name": answers[0]["name"], "arguments": {"key": _CALL_MARK}}
        call = {"type": "function", "id": answers[0]["tool_call_id"], "function": function}
        messages: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        template = self._template
        shown = [template.quoting.message(template.fitted(m)) for m in messages + answers]
        text = template.render(shown, variables, add_generation_prompt=True)
        rest = text.partition(_CALL_MARK)[2]
        if not (closing := self._closing.search(rest)):
            raise ValueError("no tag closes the turn that calls it")
        return rest[closing.start() :]

    def _encode(self, text: str) -> list[int]:
        return control.encode(self._tokenizer, text)


def _whole_characters(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
