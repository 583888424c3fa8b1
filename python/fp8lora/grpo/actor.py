"""From rows to completions: the same for training, for evaluating and for chatting."""

import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel

from fp8lora.data.rows import Row, is_token_ids
from fp8lora.grpo.batch import Batch
from fp8lora.grpo.config import GRPOConfig
from fp8lora.grpo.prompts import Prompt, room_after
from fp8lora.grpo.sampler import start_rollout
from fp8lora.grpo.tool_use import ToolUse
from fp8lora.rollout.protocol import PROMPT_ROOM, Rollout, Sampling, checked_completions
from fp8lora.rollout.stops import stop_strings_of
from fp8lora.rollout.vllm.engine.limits import temperature_obstacle
from fp8lora.training.model import (
    context_length,
    default_tokenizer,
    language_model,
    make_encoder,
    swapped,
)

logger = logging.getLogger(__name__)


class Actor:
    """`spare_tokens` is room in the sampler for prompts longer than any that it has seen."""

    def __init__(
        self,
        model: Any,
        args: GRPOConfig,
        tokenizer: Any,
        tools: Sequence[Any] | None = None,
        environment_factory: Any = None,
        *,
        rollout: Rollout | None = None,
        spare_tokens: int = 0,
    ) -> None:
        self.model, self.args = model, args
        self.encoder = make_encoder(language_model(model), tokenizer, args.chat_template_kwargs)
        self.tool_use = None
        if tools or environment_factory is not None:
            self.tool_use = ToolUse(self.encoder, args, tools, environment_factory)
        self._rollout, self._owns_rollout = rollout, rollout is None
        self._context = context_length(language_model(model))
        self._spare_tokens, self._longest = spare_tokens, 0
        if environment_factory is not None:  # What `reset` will add is not known yet.
            self._spare_tokens = args.max_prompt_length or PROMPT_ROOM

    @property
    def rollout(self) -> Rollout:
        return self.start()

    def start(self) -> Rollout:
        """The sampler, which is started unless it is running."""
        if self._rollout is None:
            args = _for_sampler(self.args)
            may_be_vllm = args.use_vllm is not False and importlib.util.find_spec("vllm")
            if may_be_vllm and not args.disable_tqdm:
                print("Starting the sampler. vLLM can take a minute or two.", file=sys.stderr)
            self._rollout = start_rollout(self.model, args, self._longest)
        return self._rollout

    def close(self) -> None:
        if self.tool_use:
            self.tool_use.toolbox.close()
        if self._rollout is not None:
            self._rollout.close()

    def prompts(self, rows: Sequence[Row]) -> list[Prompt]:
        """With an environment, the ids lack what its `reset` will add."""
        encode = self.tool_use.prompt if self.tool_use else self.encoder.prompt
        return [(row, encode(row)) for row in rows]

    def prepare(self, prompts: Sequence[Prompt], new_tokens: int | None = None) -> Sampling:
        """How to sample for these. A sampler that has no room for them is started again."""
        args, stops = self.args, self.encoder.stop_token_ids
        row, ids = max(prompts, key=lambda prompt: len(prompt[1]))
        wanted = new_tokens or args.max_completion_length
        new_tokens = room_after(row, len(ids), wanted, self._context)
        if (needed := len(ids) + new_tokens) > self._longest:
            length = max(needed + self._spare_tokens, 2 * self._longest)
            self._longest = min(length, self._context or length)
            if self._owns_rollout and self._rollout is not None:
                self._rollout.close()
                self._rollout = None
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

    def sample(self, prompts: list[Prompt], copies: int, sampling: Sampling, seed: int) -> Batch:
        batch = self.sample_and_keep_cache(prompts, copies, sampling, seed)
        if prompts:
            self.rollout.release()
        return batch

    def sample_and_keep_cache(
        self, prompts: list[Prompt], copies: int, sampling: Sampling, seed: int
    ) -> Batch:
        rows = [row for row, _ in prompts for _ in range(copies)]
        if not prompts:
            return Batch([], [], [])
        if self.tool_use:
            return self.tool_use.sample(self.rollout, rows, sampling, seed, self._longest)
        unique = [ids for _, ids in prompts]
        completions = checked_completions(self.rollout, unique, copies, sampling, seed)
        return Batch(rows, [ids for ids in unique for _ in range(copies)], completions)

    def texts(self, batch: Batch) -> list[Any]:
        """Each completion in its prompt's form: text, messages or, with no tokenizer, ids."""
        if batch.episodes:
            return [episode.messages for episode in batch.episodes]
        ids = [completion.token_ids for completion in batch.completions]
        if self.encoder.tokenizer is None:
            return ids
        return [
            [{"role": "assistant", "content": text}] if _is_chat(row["prompt"]) else text
            for row, text in zip(batch.rows, self.encoder.decode(ids), strict=True)
        ]


def tokenizer_for(model: Any, rows: Sequence[Row], given: Any) -> Any:
    """The model's own, unless one was given or every prompt is token ids."""
    if given is not None or (rows and all(is_token_ids(row.get("prompt")) for row in rows)):
        return given
    return default_tokenizer(language_model(model))


def at_temperature(sampling: Sampling, temperature: float) -> Sampling:
    if temperature == 0:
        return replace(sampling, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    return replace(sampling, temperature=temperature)


def _for_sampler(args: GRPOConfig) -> GRPOConfig:
    """Left to choose, a run does without vLLM rather than sample at another temperature."""
    if args.use_vllm is not None or not (obstacle := temperature_obstacle(args.temperature)):
        return args
    if importlib.util.find_spec("vllm"):
        logger.warning("Sampling with transformers, which is slower: %s.", obstacle)
    return replace(args, use_vllm=False)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and not is_token_ids(prompt)
