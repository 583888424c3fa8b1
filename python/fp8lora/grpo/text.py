"""Text in, text out."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from fp8lora.data.chat.prompting import prompting_for
from fp8lora.data.rows import is_chat, rows_in_memory
from fp8lora.grpo.actor import Actor, at_temperature, tokenizer_for
from fp8lora.grpo.config import SAMPLER_FIELDS, SamplerConfig
from fp8lora.guards.options import Options, option
from fp8lora.rollout.protocol import PROMPT_ROOM
from fp8lora.training.loading import sampling_model


@dataclass(kw_only=True)
class TextOptions(Options):
    adapter: bool = option(True, "false: sample from the base")
    chat: bool | None = option(None, "text is a user's turn; none: as the adapter was trained")
    system_prompt: str | None = option(None, "a system message; none: the adapter's")
    temperature: float = option(0.0, "sampling temperature; 0: greedy", at_least=0)
    max_completion_length: int | None = option(None, "in tokens; none: the setting", at_least=1)
    seed: int = option(0, "decides sampling")


class TextSampler(AbstractContextManager["TextSampler"]):
    """Completes prompts with an adapter or without, on vLLM where that is usable.

    Args:
        model: an adapter's folder, a base model's name, or a model.
        max_num_seqs: how many prompts decode together.
        settings: those of `GRPOConfig` that concern sampling and tools.
    """

    def __init__(
        self,
        model: Any,
        processing_class: Any = None,
        *,
        tools: Sequence[Any] | None = None,
        environment_factory: Any = None,
        max_num_seqs: int = 16,
        **settings: Any,
    ) -> None:
        if unknown := sorted(settings.keys() - set(SAMPLER_FIELDS)):
            raise TypeError(f"{unknown[0]} is not among the settings {', '.join(SAMPLER_FIELDS)}")
        args = SamplerConfig(**settings)
        self.model = sampling_model(model)
        tokenizer = tokenizer_for(self.model, [], processing_class)
        sizes: Any = {"max_num_seqs": max_num_seqs, "spare_tokens": PROMPT_ROOM}
        self._actor = Actor(self.model, args, tokenizer, tools, environment_factory, **sizes)

    def complete(self, prompts: Any, **options: Any) -> Any:
        """The answer to a prompt, or a list of answers to a list of prompts or rows.

        A prompt is text or chat messages. The options are `adapter=True`, `temperature=0.0`,
        `max_completion_length`, `seed=0` and, by default as the adapter was trained, `chat`
        (whether text is a user's turn) and `system_prompt`.
        """
        return complete(self._actor, prompts, **options)

    def close(self) -> None:
        self._actor.close()

    def __exit__(self, *unused: Any) -> None:
        self.close()


def complete(actor: Actor, prompts: Any, **options: Any) -> Any:
    is_single = isinstance(prompts, str) or is_chat(prompts)
    answers = [
        reply[-1]["content"] if is_chat(reply) else reply
        for reply, _ in replies(actor, [prompts] if is_single else prompts, **options)
    ]
    return answers[0] if is_single else answers


def replies(actor: Actor, prompts: Any, **options: Any) -> list[tuple[Any, bool]]:
    """Each whole completion, as a reward function gets it, and whether it was truncated."""
    asked, rows = TextOptions(**options), rows_in_memory(prompts, "prompts")
    rows = prompting_for(actor.model, rows, asked.chat, asked.system_prompt).applied(rows)
    encoded = actor.prompts(rows, asked.seed, by_agent=False)
    sampling = actor.prepare(encoded, asked.max_completion_length)
    with actor.publishing(adapter=asked.adapter):
        episodes = actor.sample(encoded, 1, at_temperature(sampling, asked.temperature), asked.seed)
        actor.rollout.release()
    truncated = (episode.completion.truncated for episode in episodes)
    return list(zip(actor.texts(episodes), truncated, strict=True))
