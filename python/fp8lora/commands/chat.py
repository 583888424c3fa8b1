"""`fp8lora chat`."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from fp8lora.commands.functions import ToolOptions
from fp8lora.commands.inputs import LOADING_FIELDS, ModelOptions, asking
from fp8lora.commands.settings import add_settings, build, given_settings, only
from fp8lora.data import DataError
from fp8lora.data.chat.messages import Message, Messages
from fp8lora.data.chat.thoughts import without_thoughts
from fp8lora.grpo.actor import Actor, tokenizer_for
from fp8lora.grpo.config import SAMPLER_FIELDS, SamplerConfig
from fp8lora.grpo.text import replies
from fp8lora.guards.options import Options, option
from fp8lora.guards.terminal import printable
from fp8lora.rollout.protocol import PROMPT_ROOM

_HELP = "/base and /adapter choose who answers. /reset forgets the conversation. Ctrl-D ends it."


@dataclass(kw_only=True)
class ChatOptions(Options):
    system_prompt: str | None = option(None, "the system message; by default the adapter's")
    temperature: float = option(0.7, "sampling temperature; 0: greedy", at_least=0)
    chat: bool = option(True, "use the chat template; false: continue each line as it is")


_SECTIONS = {
    "conversation": ChatOptions,
    "tools": only(ToolOptions, "tools"),
    "model": only(ModelOptions, *LOADING_FIELDS),
    "sampling": only(SamplerConfig, "seed", *SAMPLER_FIELDS),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, _SECTIONS)


def run(args: argparse.Namespace) -> int:
    settings = given_settings(args, _SECTIONS)
    options, source = build(ChatOptions, settings), build(ModelOptions, settings)
    tools = build(ToolOptions, settings).load()
    if not options.chat and (options.system_prompt or tools["tools"]):
        raise ValueError("--system-prompt and --tools need the chat template: leave --no-chat out")
    config = build(SamplerConfig, settings | {"temperature": options.temperature or 1})
    model, given = source.load_policy(config, settings)
    tokenizer = tokenizer_for(model, [], given)
    if options.chat and not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template: --no-chat continues text instead")
    actor = Actor(model, config, tokenizer, **tools, max_num_seqs=1, spare_tokens=PROMPT_ROOM)
    with closing(actor):
        how = asking(settings) | {"chat": options.chat, "temperature": options.temperature}
        _converse(actor, how, has_adapter=bool(source.adapter))
    return 0


def _converse(actor: Actor, how: dict[str, Any], *, has_adapter: bool) -> None:
    history: Messages = []
    is_chat, adapter, seeds = how["chat"], has_adapter, itertools.count(actor.args.seed)
    _note(_HELP)
    for line in filter(str.strip, _lines()):
        if (command := line.strip()) == "/reset":
            history = []
        elif command in ("/base", "/adapter"):
            adapter = has_adapter and command == "/adapter"
            _note(f"The {'adapter' if adapter else 'base'} answers.")
        else:
            prompt: Any = [*history, {"role": "user", "content": line}] if is_chat else line
            try:
                [(reply, is_truncated)] = replies(
                    actor, [prompt], adapter=adapter, seed=next(seeds), **how
                )
            except DataError as error:
                _note(f"Not sent: {error}. /reset starts again.")
                continue
            history = prompt + list(map(_remembered, reply)) if is_chat else []
            _show(reply if is_chat else [{"role": "assistant", "content": reply}])
            if is_truncated:
                _note("(Cut off at --max-completion-length.)")


def _remembered(message: Message) -> Message:
    """Thoughts are written in one family's tags, which another's template would not drop."""
    if message["role"] != "assistant":
        return message
    return message | {"content": without_thoughts(message["content"])}


def _lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "")


def _show(messages: Messages) -> None:
    """What the model says goes to standard output, and its use of tools beside it."""
    for message in messages:
        if message["role"] == "tool":
            _note(f"[{message['name']} returned {message['content']}]")
            continue
        if message["content"] or "tool_calls" not in message:
            print(printable(message["content"]), flush=True)
        for call in message.get("tool_calls", ()):
            function = call.get("function", call)
            _note(f"[calls {function['name']} with {function.get('arguments') or {}}]")


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
