"""From rows to completions: the same for training, for evaluating and for chatting."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel

from fp8lora.data.chat.prompting import warn_of_what_is_missing
from fp8lora.data.rows import Row, is_token_ids
from fp8lora.data.tokenizer import text_tokenizer
from fp8lora.episodes.agent.play import AgentPlayer
from fp8lora.episodes.episode import Episode, Prompt
from fp8lora.episodes.play import Opening, Player, ToolLimits
from fp8lora.episodes.toolbox import Toolbox
from fp8lora.grpo.backlog import Backlog, Choice
from fp8lora.grpo.config import SamplerConfig
from fp8lora.grpo.prompts import room_after
from fp8lora.grpo.sampler import start_rollout
from fp8lora.parallel.lockstep import Lockstep
from fp8lora.parallel.ranks import ranks_of
from fp8lora.rollout.protocol import PROMPT_ROOM, Rollout, Sampling, Stream
from fp8lora.rollout.rounds import Rounds
from fp8lora.rollout.seeds import mixed
from fp8lora.rollout.stops import stop_strings_of
from fp8lora.rollout.transformers import TransformersRollout
from fp8lora.training.model import (
    context_length,
    default_tokenizer,
    language_model,
    make_encoder,
    swapped,
)


class Actor:
    """`spare_tokens` is room in the sampler for prompts longer than any that it has seen."""

    def __init__(
        self,
        model: Any,
        args: SamplerConfig,
        tokenizer: Any,
        tools: Sequence[Any] | None = None,
        environment_factory: Any = None,
        *,
        max_num_seqs: int,
        agent: Callable[..., Any] | None = None,
        rollout: Rollout | None = None,
        spare_tokens: int = 0,
    ) -> None:
        if max_num_seqs < 1:
            raise ValueError(f"max_num_seqs must be at least 1, not {max_num_seqs}")
        self.model, self.args, self.max_num_seqs = model, args, max_num_seqs
        self.encoder = make_encoder(language_model(model), tokenizer, args.chat_template_kwargs)
        self.toolbox, self._agents, self.has_agent = None, None, agent is not None
        if agent is not None:
            if tools or environment_factory is not None:
                raise ValueError("an agent brings its own tools: leave tools and environments out")
            self._agents = AgentPlayer(agent, self.encoder, args.agent_timeout)
        if tools or environment_factory is not None:
            how: Any = {"is_threaded": args.parallel_tools, "timeout": args.tool_timeout}
            self.toolbox = Toolbox(tools, environment_factory, **how)
        schemas = self.toolbox.schemas if self.toolbox else ()
        self.tool_names = sorted({schema["function"]["name"] for schema in schemas}) or None
        has_environment = environment_factory is not None
        self.played_by = "agent" if self.has_agent else "environment" if has_environment else None
        warn_of_what_is_missing(model, self.tool_names, self.played_by)
        limits = args.max_tool_calling_iterations, args.max_tool_result_length, args.tool_timeout
        self._player = Player(self.encoder, self.toolbox, ToolLimits(*limits))
        self._rollout, self._owns_rollout = rollout, rollout is None
        self._context = context_length(language_model(model))
        self._spare_tokens, self._longest = spare_tokens, 0
        if self.played_by:  # The prompts are not known yet.
            self._spare_tokens = args.max_prompt_length or PROMPT_ROOM

    @property
    def rollout(self) -> Rollout:
        return self.start()

    def start(self) -> Rollout:
        """The sampler, which is started unless it is running."""
        if self._rollout is None:
            self._rollout = start_rollout(self.model, self.args, self._longest, self.max_num_seqs)
        return self._rollout

    def stop(self) -> bool:
        """Shuts down a sampler that it started, until it is next needed. False if none runs."""
        if self._rollout is None or not self._owns_rollout:
            return False
        self._rollout.close()
        self._rollout = None
        return True

    def close(self) -> None:
        for part in (self.toolbox, self._agents, self._rollout):
            if part is not None:
                part.close()

    def prompts(self, rows: Sequence[Row], seed: int, *, by_agent: bool = True) -> list[Prompt]:
        """`seed` decides the tasks that environments draw for them."""
        encode = (lambda row: []) if self.has_agent and by_agent else self._player.prompt_ids
        return [Prompt(row, encode(row), mixed(seed, index)) for index, row in enumerate(rows)]

    def prepare(self, prompts: Sequence[Prompt], new_tokens: int | None = None) -> Sampling:
        """How to sample for these. A sampler that has no room for them is started again."""
        args, stops = self.args, self.encoder.stop_token_ids
        row, ids, _ = max(prompts, key=lambda prompt: len(prompt.ids))
        wanted = new_tokens or args.max_completion_length
        new_tokens = room_after(row, len(ids), wanted, self._context)
        if (needed := len(ids) + new_tokens) > self._longest:
            length = max(needed + self._spare_tokens, 2 * self._longest)
            self._longest = min(length, self._context or length)
            if self.stop():
                self.rollout.publish()
        strings = stop_strings_of(self.encoder.tokenizer, args.stop_strings, stops)
        truncation = args.top_p, args.top_k, stops, args.min_p or 0.0
        return Sampling(new_tokens, args.temperature, *truncation, strings)

    @contextmanager
    def publishing(self, *, adapter: bool) -> Iterator[None]:
        """Within it, the sampler runs the present adapter, or else the base alone."""
        rollout, model = self.rollout, self.model
        if adapter or not isinstance(model, PeftModel):
            rollout.publish()
            yield
            return
        # A sampler with its own copy gets an adapter of zeros. One that runs the model sees none.
        ups = {name: w for name, w in model.named_parameters() if ".lora_B." in name}
        trained = [(weight, weight.requires_grad) for weight in model.parameters()]
        with torch.no_grad(), swapped(ups, {n: torch.zeros_like(w) for n, w in ups.items()}):
            rollout.publish()
        try:
            with model.disable_adapter():
                yield
        finally:
            for weight, requires_grad in trained:  # PEFT turns it on for the whole adapter.
                weight.requires_grad = requires_grad
        rollout.publish()

    def sample(
        self, prompts: Sequence[Prompt], copies: int, sampling: Sampling, seed: int
    ) -> list[Episode]:
        """A group for each prompt, in their order. The sampler keeps its cache."""
        backlog = Backlog(len(prompts), copies)
        groups, _ = self.sample_round(backlog, dict(enumerate(prompts)), sampling, 0, seed)
        return [episode for group in groups for episode in group.episodes]

    def sample_round(
        self,
        backlog: Backlog,
        upcoming: Mapping[int, Prompt],
        sampling: Sampling,
        round_: int,
        seed: int,
    ) -> Choice:
        def open_group(place: int) -> list[Opening]:
            player = self._agents if self._agents and not upcoming[place].ids else self._player
            return player.open(upcoming[place], backlog.group_size, sampling, self._longest)

        def play(stream: Stream) -> Choice:
            return backlog.sample(stream, upcoming, open_group, round_, seed)

        with self._stream(backlog, seed) as stream:
            if (ranks := ranks_of(self.model)) is None:
                return play(stream)
            return Lockstep(ranks, stream, self.encoder.tokenizer).run(play, Choice.for_other_ranks)

    def texts(self, episodes: Sequence[Episode]) -> list[Any]:
        """Each completion in its prompt's form: text, messages or, with no tokenizer, ids."""
        if dialogues := [episode.dialogue.messages for episode in episodes if episode.dialogue]:
            return dialogues
        ids = [episode.completion.token_ids for episode in episodes]
        if self.encoder.tokenizer is None:
            return ids
        return [
            [{"role": "assistant", "content": text}] if _is_chat(episode.row["prompt"]) else text
            for episode, text in zip(episodes, self.encoder.decode(ids), strict=True)
        ]

    def _stream(self, backlog: Backlog, seed: int) -> AbstractContextManager[Stream]:
        """Where no request has to join a running batch, a sampler is just asked to `generate`."""
        rollout: Any = self.rollout
        has_turns = self._player.has_turns or self.has_agent
        is_gradual = has_turns or backlog.most_rounds_late or backlog.judge
        if is_gradual and hasattr(rollout, "stream"):
            return rollout.stream()
        if has_turns and isinstance(rollout, TransformersRollout):
            return nullcontext(rollout.rounds(seed, backlog.group_size))
        return nullcontext(Rounds(rollout, seed, backlog.group_size))


def tokenizer_for(model: Any, rows: Sequence[Row], given: Any) -> Any:
    """The model's own, unless one was given or every prompt is token ids."""
    if given is not None or (rows and all(is_token_ids(row.get("prompt")) for row in rows)):
        return text_tokenizer(given)
    return default_tokenizer(language_model(model))


def at_temperature(sampling: Sampling, temperature: float) -> Sampling:
    if temperature == 0:
        return replace(sampling, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    return replace(sampling, temperature=temperature)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and not is_token_ids(prompt)
