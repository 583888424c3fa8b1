"""How prompts are put to a model. What is not said again is as its adapter was trained."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp8lora.data.chat.messages import as_chats
from fp8lora.data.rows import Row, is_chat

_ADVICE = {
    "messages": "--chat (chat=True) sends text as a user's message",
    "text": "--no-chat (chat=False) continues text as it is",
}


@dataclass(frozen=True)
class Prompting:
    """A model that has been trained has one, as `fp8lora_prompting`, and so has its record."""

    chat: bool | None = None
    system_prompt: str | None = None
    prompt_form: str | None = None  # "messages" or "text", if the model got only that.
    chat_template_kwargs: dict | None = None
    tools: list | None = None  # The names of those that it could call.
    played_by: str | None = None  # "environment" or "agent".

    def applied(self, rows: list[Row]) -> list[Row]:
        return as_chats(rows, self.system_prompt) if self.chat else rows


def trained_prompting(model: Any) -> Prompting:
    return getattr(model, "fp8lora_prompting", None) or Prompting()


def prompting_for(
    model: Any,
    rows: Sequence[Row],
    chat: bool | None = None,
    system_prompt: str | None = None,
    *,
    by_agent: bool = False,
) -> Prompting:
    """None takes the adapter's value, and "" is no system prompt. A system prompt implies chat."""
    if by_agent:  # It writes its own messages, from the columns as they are.
        return Prompting(bool(chat or system_prompt), system_prompt or None, "messages")
    was, forms = trained_prompting(model), set(map(_form, rows))
    if system_prompt is None:
        system_prompt = None if chat is False or None in forms else was.system_prompt
    chat = bool(system_prompt or (was.chat if chat is None else chat))
    forms = {"messages" if form and chat else form for form in forms}
    now = Prompting(chat, system_prompt or None, forms.pop() if len(forms) == 1 else None)
    if was.prompt_form in _ADVICE and now.prompt_form not in (None, was.prompt_form):
        warnings.warn(
            f"the prompts are {now.prompt_form}, though the adapter was trained on "
            f"{was.prompt_form}. {_ADVICE[was.prompt_form]}",
            stacklevel=2,
        )
    elif was.chat:  # Otherwise its rows may have had this system message as their own.
        _warn_of_change("system_prompt", now.system_prompt, was.system_prompt)
    return now


def template_kwargs_for(model: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    """None takes the adapter's."""
    was = trained_prompting(model)
    if given is not None and was != Prompting():
        _warn_of_change("chat_template_kwargs", given, was.chat_template_kwargs or {})
    return (was.chat_template_kwargs or {}) if given is None else given


def warn_of_what_is_missing(model: Any, tools: list[str] | None, played_by: str | None) -> None:
    """These are the user's code, so they are never taken from the adapter's folder."""
    was, missing = trained_prompting(model), []
    if was.played_by and not played_by:
        missing.append("an agent" if was.played_by == "agent" else "an environment")
    if played_by != "agent" and (names := [n for n in was.tools or () if n not in (tools or ())]):
        missing.append(f"the tools {names!r:.300}")
    if missing:
        warnings.warn(
            f"the adapter was trained with {' and '.join(missing)}, and now runs without. "
            "--tools, --environment-factory and --agent are not taken from its folder",
            stacklevel=3,
        )


def _form(row: Row) -> str | None:
    if is_chat(row.get("prompt")) or is_chat(row.get("messages")):
        return "messages"
    return "text" if isinstance(row.get("prompt"), str) else None


def _warn_of_change(name: str, value: Any, was: Any) -> None:
    if value != was:
        message = f"using {name} = {value!r:.300}, though the adapter was trained with {was!r:.300}"
        warnings.warn(message, stacklevel=3)
