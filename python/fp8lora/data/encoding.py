"""Rows to token ids: prompts for GRPO, and sequences with their targets for SFT."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from fp8lora.data.rows import Row, is_token_ids

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    """A sequence for SFT, and for each token whether the model is taught to predict it."""

    token_ids: list[int]
    is_target: list[bool]


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    vocab_size: int
    stop_token_ids: tuple[int, ...]
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def prompt(self, row: Row) -> list[int]:
        """The ids that the model continues."""
        prompt = row.require("prompt")
        if is_token_ids(prompt):
            ids = prompt
        elif isinstance(prompt, str):
            ids = self._text(row, prompt)
        else:
            messages = _messages(row, "prompt")
            # A prompt that ends in the assistant's turn is an answer begun for it.
            begun = messages[-1]["role"] == "assistant"
            ids = self._chat(
                row, messages, add_generation_prompt=not begun, continue_final_message=begun
            )
        return self._checked(row, ids)

    def example(self, row: Row, *, completion_only: bool, assistant_only: bool) -> Example:
        """The sequence of a prompt/completion, messages or text row, in that order of choice."""
        # In a table that mixes kinds of row, the other kinds' columns are there but empty.
        present = [column for column in ("completion", "messages", "text") if column in row]
        kinds = [column for column in present if row[column] not in (None, "", [])] or present
        if "completion" in kinds:
            prompt, ids = self.prompt(row), self._with_completion(row)
            # A token that straddles the boundary belongs to the completion.
            start = _common_length(prompt, ids) if completion_only else 0
            is_target = [index >= start for index in range(len(ids))]
        elif "messages" in kinds:
            messages = _messages(row, "messages")
            ids = self._chat(row, messages)
            is_target = self._replies(row, messages, ids) if assistant_only else [True] * len(ids)
        elif "text" in kinds:
            ids = self._ended(self._text(row, _string(row, "text")))
            is_target = [True] * len(ids)
        else:
            raise row.error(
                f"needs 'text', 'messages', or 'prompt' and 'completion', but has {list(row)}"
            )
        return Example(self._checked(row, ids), [False, *is_target[1:]])

    def _with_completion(self, row: Row) -> list[int]:
        prompt, completion = row["prompt"], row.require("completion")
        if is_token_ids(prompt) and is_token_ids(completion):
            return prompt + completion
        if isinstance(prompt, str):
            return self._ended(self._text(row, prompt + _string(row, "completion")))
        if isinstance(completion, list):
            reply = _messages(row, "completion")
        else:
            reply = [{"role": "assistant", "content": _string(row, "completion")}]
        return self._chat(row, _messages(row, "prompt") + reply)

    def _replies(self, row: Row, messages: Messages, ids: list[int]) -> list[bool]:
        """Marks each assistant turn, from the end of its header through its stop token."""
        is_target, end = [False] * len(ids), 0
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or turn == 0:
                continue
            before = self._chat(row, messages[:turn], add_generation_prompt=True)
            start = _common_length(before, ids)
            stop = next((i for i in range(start, len(ids)) if ids[i] in self.stop_token_ids), None)
            if stop is None or start < end:
                raise row.error(
                    f"cannot find message {turn + 1} in what the chat template wrote. Turn "
                    "assistant_only_loss off, or use prompt/completion rows"
                )
            end = stop + 1
            is_target[start:end] = [True] * (end - start)
        return is_target

    def _text(self, row: Row, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise row.error(f"the text has half of a character: {text[error.start]!a}") from None
        # Text that went through a chat template already has its start token.
        start = self.tokenizer.bos_token
        has_start = bool(start) and text.startswith(start)
        return self.tokenizer.encode(text, add_special_tokens=not has_start, verbose=False)

    def _chat(self, row: Row, messages: Messages, **options: bool) -> list[int]:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, **options, **self.chat_template_kwargs
            )
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # A template is a program, and raises what it likes.
            raise row.error(f"the tokenizer's chat template failed: {error}") from error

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


def _messages(row: Row, column: str) -> Messages:
    value = row.require(column)
    if not isinstance(value, list):
        raise row.error(f"{column!r} is {value!r:.60}, where text or chat messages belong")
    for number, message in enumerate(value, start=1):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or (message.get("content") is None and not message.get("tool_calls")):
            raise row.error(
                f"message {number} of {column!r} needs a 'role' and a 'content': {message!r:.80}"
            )
    # Parquet gives every message the keys of all the others, as nulls.
    return [
        {key: part for key, part in message.items() if part is not None}
        | {"role": normalize("NFKC", message["role"]).strip(" .:").lower()}
        for message in value
    ]


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
