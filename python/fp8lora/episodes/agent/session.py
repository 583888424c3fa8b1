"""One rollout's side of the endpoint: a request becomes a turn, and the turn an answer."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fp8lora.data.chat.control import any_of
from fp8lora.data.chat.messages import Message, Messages, thought_of, tool_call
from fp8lora.data.chat.thoughts import with_think_tags, without_thoughts
from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import DataError
from fp8lora.episodes.agent.history import History
from fp8lora.episodes.agent.wire import Answer, Refusal, Request, answer
from fp8lora.episodes.calls import Call
from fp8lora.episodes.format import LONGEST_TOKEN, ToolFormat, is_left_thinking
from fp8lora.rollout.driver import Pause, Script, Turn
from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.stops import stop_strings_of


class Session:
    """The model writes `sampling.max_new_tokens` in all. No sequence has over `longest` tokens."""

    def __init__(
        self,
        encoder: Encoder,
        format_for: Callable[[Any], ToolFormat],
        encode: Callable[[str], list[int]],  # It takes a row, as JSON.
        sampling: Sampling,
        longest: int,
    ) -> None:
        self._encoder, self._format_for, self._encode = encoder, format_for, encode
        self.sampling, self._longest = sampling, longest
        self.history, self._calls = History(), 0
        self.is_out_of_room = False
        self.first_request: Messages = []
        self.conversation: Messages = []  # The latest, through its reply.

    def check_size(self, body: bytes) -> None:
        """Refuses, before it is tokenized, what cannot fit."""
        if len(body) > LONGEST_TOKEN * self._longest:
            raise self._no_room(f"{len(body)} bytes")

    def serve(self, request: Request, is_heard: Callable[[], bool]) -> Script[Answer]:
        """A turn that ends when its agent no longer `is_heard` is no part of the rollout."""
        format_, prompt = self._format(request), self._prompt(request)
        opening = self._opening(request, format_)
        room = self._room(len(prompt) + len(opening))
        run, ends = self.sampling.stop_strings, self.sampling.stop_token_ids
        stops = [*(run.strings if run else ()), *request.stops]
        sampling = replace(
            self.sampling,
            max_new_tokens=min(room, request.max_tokens or room),
            stop_strings=stop_strings_of(self._encoder.tokenizer, stops, ends),
        )
        turn = yield Turn(prompt + opening, sampling)
        yield Pause(len(turn.token_ids))  # The agent's client is about to work on the answer.
        if not is_heard():
            raise Refusal("the rollout has ended")
        self.history.add(prompt + opening, turn)
        self.is_out_of_room = turn.truncated and len(turn.token_ids) == room
        reply = self._reply(request, format_, prompt, opening + turn.token_ids, turn)
        return answer(request, reply, turn.truncated, len(prompt + opening), len(turn.token_ids))

    def _format(self, request: Request) -> ToolFormat:
        for name in self._encoder.template.unused(request.variables):
            if name in request.variables:
                raise Refusal(f"{self._encoder.template.name} does not use {name!r:.60}", name)
        try:
            return self._format_for(request.variables["tools"] if request.callable else [])
        except ValueError as error:
            raise Refusal(f"tools cannot be served: {error}", "tools") from None

    def _prompt(self, request: Request) -> list[int]:
        """It continues the tokens of an earlier turn, where it extends that conversation."""
        if resumed := self.history.resumed(request.messages, request.variables):
            tokens, added = resumed
            # A template is a program, and raises what it likes. The whole then shows why.
            with suppress(Exception):
                between = self._format_for([]).tokens_between(tokens, added, request.variables)
                # Some templates move a late system message to the top.
                late = (m["content"].strip() for m in added if m["role"] == "system")
                if all(text in self._encoder.tokenizer.decode(between) for text in late):
                    return tokens + between
        fields = {"prompt": request.messages, "chat_template_kwargs": request.variables}
        try:
            return self._encode(json.dumps(fields))
        except DataError as error:
            raise Refusal(str(error), "messages") from None

    def _opening(self, request: Request, format_: ToolFormat) -> list[int]:
        """The start of a call that the request demands. It is written for the model."""
        try:
            names, variables = request.callable, request.variables
            return format_.call_opening(names, variables) if request.must_call else []
        except Exception as error:
            raise Refusal(f"tool_choice cannot force a call: {error}", "tool_choice") from None

    def _room(self, prompt_length: int) -> int:
        if prompt_length >= self._longest:
            raise self._no_room(f"{prompt_length} tokens")
        if not (left := self.sampling.max_new_tokens - self.history.sampled_tokens):
            self.is_out_of_room = True
            used = self.history.sampled_tokens
            problem = f"the rollout has used its max_completion_length of {used} tokens"
            raise Refusal(problem, "messages", "context_length_exceeded")
        return min(left, self._longest - prompt_length)

    def _no_room(self, size: str) -> Refusal:
        self.is_out_of_room = True
        problem = (
            f"the messages have {size}, and the maximum context length is {self._longest} tokens. "
            "max_prompt_length adds room, up to the model's context"
        )
        return Refusal(problem, "messages", "context_length_exceeded")

    def _reply(
        self,
        request: Request,
        format_: ToolFormat,
        prompt: list[int],
        ids: list[int],
        turn: Completion,
    ) -> Message:
        """The message for the agent. Later requests extend its tokens only if it tells them all."""
        tokenizer = self._encoder.tokenizer
        text = tokenizer.decode(ids[:-1] if ids[-1] in self._encoder.stop_token_ids else ids)
        written = len(tokenizer.decode(ids[: -len(turn.token_ids)]))
        if stop := any_of(request.stops).search(text, written):
            text = text[: stop.start()]
            ids = tokenizer.encode(text, add_special_tokens=False)  # Only to be read.
        message, calls = format_.read(prompt, ids, request.variables) if ids else ({}, [])
        # The API has no place for a broken call. The agent gets its text, and rewards do not.
        is_broken = bool(calls) and (turn.truncated or any(call.flaw for call in calls))
        if is_left_thinking(tokenizer, prompt, text):
            message, calls, is_broken = {"content": f"{text}</think>"}, [], False
        reply = _with_thoughts_apart({"content": text} if is_broken else message)
        if calls and not is_broken:
            reply["tool_calls"] = list(map(self._numbered, calls[: request.most_calls]))

        self.first_request = self.first_request or request.messages
        judged = reply | ({"content": "", "malformed_call": text} if is_broken else {})
        self.conversation = [*request.messages, judged]
        if not stop and calls == calls[: request.most_calls]:
            self.history.name_latest(reply)
        return reply

    def _numbered(self, call: Call) -> Message:
        self._calls += 1
        # Some formats are Python's literals, which JSON cannot all hold.
        arguments = json.loads(json.dumps(call.arguments, default=str, skipkeys=True))
        return tool_call(call.id or f"call{self._calls:05}", call.name, arguments)


def _with_thoughts_apart(message: Message) -> Message:
    content = with_think_tags(str(message.get("content", "")))
    thought = thought_of(message)
    if "</think>" in content:
        thought += content.rpartition("</think>")[0].replace("<think>", "")
        content = without_thoughts(content).strip()
    thoughts = {"reasoning_content": thought.strip()} if thought.strip() else {}
    return {"role": "assistant", "content": content, **thoughts}
