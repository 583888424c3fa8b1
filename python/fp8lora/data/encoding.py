"""Rows to token ids: prompts for GRPO, and sequences with their targets for SFT."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from fp8lora.data.chat import control
from fp8lora.data.chat.conversation import Chat, Turn, render_chat
from fp8lora.data.chat.messages import (
    Messages,
    check_text_only,
    continued,
    read_messages,
    read_variables,
)
from fp8lora.data.chat.template import ChatTemplate, common_length
from fp8lora.data.chat.thoughts import THINK_TAGS, with_think_tags
from fp8lora.data.chat.weights import has_other_weight, is_taught
from fp8lora.data.rows import Row, RowWarnings, is_token_ids, system_text


@dataclass(frozen=True)
class Example:
    """A sequence for SFT, and for each token whether the model is taught to predict it."""

    token_ids: list[int]
    is_target: list[bool]


@dataclass(frozen=True)
class Encoder:
    """`stop_token_ids` gains the chat template's end-of-turn tokens, which a base model lacks."""

    tokenizer: Any
    vocab_size: int
    stop_token_ids: tuple[int, ...]
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        ends = self.template.stop_token_ids - set(self.stop_token_ids)
        stops = (*self.stop_token_ids, *sorted(end for end in ends if end < self.vocab_size))
        object.__setattr__(self, "stop_token_ids", stops)

    def prompt(self, row: Row, observation: str = "") -> list[int]:
        """The ids that the model continues. An environment's `observation` may end the prompt."""
        check_text_only(row, self._warn)
        prompt = row.require("prompt")
        if is_token_ids(prompt):
            return self._checked(row, prompt)
        if isinstance(prompt, str):
            if observation:
                prompt = prompt.removesuffix(observation) + self.template.quoting.text(observation)
            ids = self._text(row, prompt)
        else:
            prompt = self._chat(row, read_messages(row, "prompt"), as_prompt=True).text
            ids = self._encode(row, prompt)
        if (system := system_text(row)) and system.strip() not in prompt:
            self._warn(row, "the model is not shown 'system': put it in 'prompt', as a message")
        return self._checked(row, ids)

    def example(self, row: Row, *, completion_only: bool, assistant_only: bool) -> Example:
        """The sequence of a prompt/completion, messages or text row, in that order of choice."""
        check_text_only(row, self._warn)
        if not is_taught(row) or row.get("label") is False:
            self._warn(row, "the row is taught despite its weight or label: leave it out instead")
        # In a table that mixes kinds of row, the other kinds' columns are there but empty.
        present = [column for column in ("completion", "messages", "text") if column in row]
        kinds = [column for column in present if row[column] not in (None, "", [])] or present
        if "completion" in kinds:
            ids, is_target = self._with_completion(row, completion_only, assistant_only)
        elif "messages" in kinds:
            chat = self._chat(row, read_messages(row, "messages"))
            ids = self._checked(row, self._encode(row, chat.text))
            is_target = self._targets(row, chat, len(ids), assistant_only)
        elif "text" in kinds:
            ids = self._ended(self._text(row, _string(row, "text")))
            is_target = [True] * len(ids)
        else:
            raise row.error(
                f"needs 'text', 'messages', or 'prompt' and 'completion', but has {list(row)}"
            )
        return Example(self._checked(row, ids), [False, *is_target[1:]])

    def decode(self, completions: list[list[int]]) -> list[str]:
        """Their text, with no end-of-turn token and no special ones. Thoughts are in `<think>`."""
        ends = self.template.stop_token_ids
        return [self._decode(ids[:-1] if ids[-1] in ends else ids) for ids in completions]

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.chat_template_kwargs)

    @cached_property
    def _warn(self) -> RowWarnings:
        return RowWarnings()

    def _decode(self, ids: list[int]) -> str:
        special = self.template.special_tokens
        if found := {special[token] for token in ids if token in special}:
            text = self.tokenizer.decode(ids)
            if (tagged := with_think_tags(text)) != text or found.intersection(THINK_TAGS):
                return control.any_of(found.difference(THINK_TAGS)).sub("", tagged)
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def _with_completion(
        self, row: Row, completion_only: bool, assistant_only: bool
    ) -> tuple[list[int], list[bool]]:
        prompt_ids, prompt, completion = self.prompt(row), row["prompt"], row.require("completion")
        for name in ("input", "context"):  # Alpaca's and Dolly's instructions refer to these.
            words = re.findall(r"\w+", text) if isinstance(text := row.get(name), str) else []
            if not all(map(str(prompt).__contains__, words)):
                self._warn(row, f"the model is not shown {name!r}: put it in 'prompt'")
        if is_token_ids(prompt) and is_token_ids(completion):
            ids, chat = prompt + completion, None
        elif isinstance(prompt, str):
            ids, chat = self._ended(self._text(row, prompt + _string(row, "completion"))), None
        else:
            if isinstance(completion, list):
                reply = read_messages(row, "completion")
            else:
                reply = [{"role": "assistant", "content": _string(row, "completion")}]
            chat = self._chat(row, continued(read_messages(row, "prompt"), reply))
            ids = self._encode(row, chat.text)
        # A token that straddles the boundary belongs to the completion.
        start = common_length(prompt_ids, ids) if completion_only else 0
        if chat and completion_only and start < len(prompt_ids):
            # The template may write the prompt differently once it has been answered.
            first = len(chat.messages) - len(reply)
            turns = [turn for turn in chat.turns() or () if turn.message == first]
            for turn_start, _ in self._token_spans(chat.text, turns[:1]):
                is_continued = first < len(prompt)
                start = max(start, turn_start) if is_continued else turn_start
        allowed = self._targets(row, chat, len(ids), assistant_only) if chat else [True] * len(ids)
        return ids, [False] * start + allowed[start:]

    def _targets(self, row: Row, chat: Chat, length: int, assistant_only: bool) -> list[bool]:
        """An assistant's turn is on or off from the end of its header through its end token."""
        messages = chat.messages
        if any(map(has_other_weight, messages)):
            self._warn(row, "a message's weight is neither 0 nor 1, and counts as 1")
        off = {index for index, message in enumerate(messages) if not is_taught(message)}
        if not (assistant_only or off):
            return [True] * length
        if (turns := chat.turns()) is None:
            advice = "Remove the weights of 0" if off else "Turn assistant_only_loss off"
            raise row.error(
                f"cannot find the assistant's turns in what {self.template.name} wrote. "
                f"{advice}, or use prompt/completion rows"
            )
        # Only replies can be told apart, so any other message that is off takes the rest along.
        assistant_only |= any(i == 0 or messages[i]["role"] != "assistant" for i in off)
        if assistant_only and messages[0]["role"] == "assistant" and 0 not in off:
            self._warn(row, "message 1 is the assistant's but answers nothing, so it is not taught")
        is_target = [not assistant_only] * length
        for turn, (start, end) in zip(turns, self._token_spans(chat.text, turns), strict=True):
            is_target[start:end] = [turn.message not in off] * (end - start)
        return is_target

    def _token_spans(self, text: str, turns: Iterable[Turn]) -> list[tuple[int, int]]:
        """The tokens that overlap each turn."""
        if not getattr(self.tokenizer, "is_fast", False):  # It keeps no offsets.
            encode = partial(control.encode, self.tokenizer)
            ids = encode(text)
            return [
                (common_length(encode(text[: turn.start]), ids), len(encode(text[: turn.end])))
                for turn in turns
            ]
        starts, ends = zip(*control.offsets(self.tokenizer, text), strict=True)
        return [(bisect_right(ends, turn.start), bisect_left(starts, turn.end)) for turn in turns]

    def _chat(self, row: Row, messages: Messages, *, as_prompt: bool = False) -> Chat:
        return render_chat(self.template, row, messages, self._warn, as_prompt=as_prompt)

    def _text(self, row: Row, text: str) -> list[int]:
        for name in read_variables(row, self._warn):
            self._warn(row, f"the model is not shown {name!r}: only chat messages use a template")
        # Text that went through a chat template already has its start token.
        start = self.tokenizer.bos_token
        return self._encode(row, text, add_special_tokens=not (start and text.startswith(start)))

    def _encode(self, row: Row, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise row.error(f"the text has half of a character: {text[error.start]!a}") from None
        return control.encode(self.tokenizer, text, add_special_tokens=add_special_tokens)

    def _ended(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _checked(self, row: Row, ids: list[int]) -> list[int]:
        if not ids:
            raise row.error("the tokenizer made no tokens of it")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise row.error(
                    f"token id {token} is outside the model's vocabulary of {self.vocab_size}. "
                    "Is this the model's own tokenizer?"
                )
        return ids


def _string(row: Row, column: str) -> str:
    value = row.require(column)
    if type(value) not in (str, int, float):
        raise row.error(f"{column!r} must be text, not {value!r:.60}")
    return str(value)
