"""A row's messages as the template writes them, with a warning for whatever it leaves out."""

from dataclasses import dataclass
from operator import eq
from typing import Any

from fp8lora.data.chat.marks import Anchor, MarkedChat
from fp8lora.data.chat.messages import Messages, read_variables
from fp8lora.data.chat.template import ChatTemplate
from fp8lora.data.chat.turns import Turn, assistant_turns
from fp8lora.data.rows import Row, RowWarnings


@dataclass(frozen=True)
class Chat:
    template: ChatTemplate
    messages: Messages
    variables: dict[str, Any]
    text: str
    anchors: list[Anchor] | None

    def turns(self) -> list[Turn] | None:
        """The assistant's, or None if the text cannot be divided into turns."""
        if self.anchors is None:
            return None
        return assistant_turns(
            self.template, self.messages, self.variables, self.text, self.anchors
        )


def render_chat(
    template: ChatTemplate, row: Row, messages: Messages, warn: RowWarnings, *, as_prompt: bool
) -> Chat:
    """A prompt is left open for the model. Anything else is closed, so that it learns to stop."""
    fitted = [template.fitted(message) for message in messages]
    messages = [template.quoting.message(message) for message in fitted]
    if messages != fitted:
        number = list(map(eq, messages, fitted)).index(False) + 1
        warn(row, f"message {number} spells out a control token, which stays text", kind="quoted")
    variables, marked = read_variables(row, warn), MarkedChat(messages)
    ends_in_reply = messages[-1]["role"] == "assistant"
    options = {}
    if as_prompt:
        # A prompt that ends in the assistant's turn is an answer begun for it.
        options["continue_final_message" if ends_in_reply else "add_generation_prompt"] = True
    try:
        text = template.render(messages, variables, **options)
    except Exception as error:  # A template is a program, and raises what it likes.
        raise row.error(f"the tokenizer's chat template failed: {error}") from error
    try:
        anchors, dropped = marked.locate(
            template.render(marked.messages, variables, **options), text
        )
    except Exception:
        anchors, dropped = None, []
        warn(row, f"cannot check whether {template.name} shows every message")

    for index, kind in dropped:
        role = messages[index]["role"]
        problem = f"{template.name} leaves out the {kind} of message {index + 1} ({role!r:.40})"
        warn(row, problem, kind=(kind, role, index + 1 == len(messages)))
    for name in template.unused(variables):
        warn(row, f"{template.name} does not use {name!r}")
    ends = template.turn_ends
    if not template.stop_token_ids:
        warn(row, f"{template.name} ends turns with no single token, so only the model's stop it")
    if ends_in_reply and not as_prompt:
        text += (
            ends.missing_after_call if "tool_calls" in messages[-1] else ends.missing_after_reply
        )
    return Chat(template, messages, variables, text, anchors)
