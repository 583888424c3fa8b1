"""Rollouts through transformers' own `generate`, on the very model being trained."""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from fp8lora.ops.backend import attention_of_any_shape
from fp8lora.rollout.distribution import kept_logits
from fp8lora.rollout.pasts import Past, cache_of, drops_only_old_keys, is_plain
from fp8lora.rollout.protocol import Completion, Sampling, through_stop_string
from fp8lora.rollout.rounds import Request, Rounds
from fp8lora.rollout.stops import StopStrings

logger = logging.getLogger(__name__)

_FREE_PADDING = 128  # tokens


class TransformersRollout:
    """Samples at most `max_num_seqs` sequences at a time, or one prompt's group if that is more.

    A batch is padded to its longest prompt, so far shorter ones get a batch of their own.
    """

    def __init__(self, model: Any, *, max_num_seqs: int = 256) -> None:
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._max_num_seqs = max_num_seqs
        inputs = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in inputs else "past_key_values"  # The older name.
        self._takes_cache = self._shares_prefill = {"position_ids", self._cache_name} <= {*inputs}
        self._pads = "attention_mask" in inputs  # Without one, padding would be read as text.
        if not self._pads:
            logger.warning(
                "Sampling each prompt length apart, which is slower: %s takes no attention mask.",
                type(self._model).__name__,
            )
        # transformers 5.17 would compute a balancing loss at each step, and fail with a cache.
        balances = getattr(self._model.config.get_text_config(), "output_router_logits", False)
        self._options = {"output_router_logits": False} if balances else {}

    def publish(self) -> None:
        """Nothing to copy: the sampler is the model."""

    def release(self) -> None:
        """Nothing to free: a KV cache lives for one call."""

    def close(self) -> None:
        """Nothing to free."""

    def generate(
        self, prompts: list[list[int]], num_generations: int, sampling: Sampling, seed: int
    ) -> list[Completion]:
        rooms = [sampling.max_new_tokens] * (len(prompts) * num_generations)
        return self.go_on(prompts, num_generations, sampling, seed, rooms, pasts=None)

    def rounds(self, seed: int, group_size: int) -> Rounds:
        """For episodes of several turns, whose earlier tokens are then not computed again."""
        config = self._model.config.get_text_config()
        return _Rounds(self, seed, group_size, getattr(config, "max_position_embeddings", None))

    def go_on(
        self,
        prompts: list[list[int]],
        copies: int,
        sampling: Sampling,
        seed: int,
        rooms: list[int],
        pasts: list[Past] | None,
    ) -> list[Completion]:
        """`generate`, with a limit for each completion, and a past that it uses and renews."""
        generator = torch.Generator(self._model.device).manual_seed(seed)
        most, drawn = max(1, self._max_num_seqs // copies), dict[int, Completion]()
        with torch.no_grad(), attention_of_any_shape(), self._plain_generation():
            for batch in _batches_by_length(prompts, most, sampling.max_new_tokens, self._pads):
                rows = [index * copies + copy for index in batch for copy in range(copies)]
                own = [rooms[row] for row in rows], [pasts[row] for row in rows] if pasts else []
                draw = _Draw(sampling, generator)
                completions = self._generate([prompts[i] for i in batch], copies, draw, *own)
                drawn |= zip(rows, completions, strict=True)
        return [drawn[row] for row in range(len(rooms))]

    def _generate(
        self,
        prompts: list[list[int]],
        copies: int,
        draw: "_Draw",
        rooms: list[int],
        pasts: list[Past],
    ) -> list[Completion]:
        sampling, stops, device = draw.sampling, draw.sampling.stop_token_ids, self._model.device
        width, rows = max(map(len, prompts)), [p for p in prompts for _ in range(copies)]
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device)
        lengths = torch.tensor(list(map(len, prompts)), device=device)
        mask = (torch.arange(width, 0, -1, device=device) <= lengths[:, None]).long()
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        cache = cache_of(pasts, rows) if pasts else None
        if (
            cache is None
            and pasts
            and self._takes_cache
            and drops_only_old_keys(self._model.config)
        ):
            cache = DynamicCache()  # It keeps the keys that the next turn's window may still need.
        if cache is None and copies > 1 and min(map(len, prompts)) > 1:
            cache = self._prefill(ids, mask, positions, copies)
        # Given a cache alone, Qwen-VL would take its positions from the batch before.
        start = {self._cache_name: cache, "position_ids": positions.repeat_interleave(copies, 0)}
        ends = torch.tensor(rooms, device=device) + width
        output = self._model.generate(
            input_ids=ids.repeat_interleave(copies, dim=0),
            attention_mask=mask.repeat_interleave(copies, dim=0),
            generation_config=GenerationConfig(
                max_new_tokens=sampling.max_new_tokens,
                do_sample=False,
                use_cache=True,
                eos_token_id=list(stops) or None,
                pad_token_id=stops[0] if stops else 0,
                return_dict_in_generate=True,
            ),
            logits_processor=LogitsProcessorList([draw]),
            stopping_criteria=StoppingCriteriaList([_Ended(sampling.stop_strings, width, ends)]),
            **({} if cache is None else start),
            **self._options,
        )
        tokens, logprobs = output.sequences[:, width:].tolist(), torch.stack(draw.logprobs, dim=1)
        completions = [
            through_stop_string(_through_first_stop(drawn[:room], values, stops), sampling)
            for drawn, values, room in zip(tokens, logprobs.tolist(), rooms, strict=True)
        ]
        if pasts and self._takes_cache and is_plain(cache := output.get(self._cache_name)):
            for row, (past, prompt) in enumerate(zip(pasts, rows, strict=True)):
                past.keep(prompt + completions[row].token_ids[:-1], cache, row, width - len(prompt))
        return completions

    def _prefill(self, ids: Tensor, mask: Tensor, positions: Tensor, copies: int) -> Any:
        """Runs each prompt, less its last token, once for its whole group, where the cache is only
        keys and values. Returns that cache."""
        if not self._shares_prefill:
            return None
        # Through `generate`, where some models drop the positions, as they will at every step.
        one_step = GenerationConfig(max_new_tokens=1, use_cache=True, return_dict_in_generate=True)
        output = self._model.generate(
            input_ids=ids[:, :-1],
            attention_mask=mask[:, :-1],
            position_ids=positions[:, :-1],
            generation_config=one_step,
            **self._options,
        )
        cache: Any = getattr(output, self._cache_name, None)
        self._shares_prefill = is_plain(cache)
        if not self._shares_prefill:
            return None
        cache.batch_repeat_interleave(copies)
        return cache

    @contextmanager
    def _plain_generation(self) -> Iterator[None]:
        """No dropout, and none of the checkpoint's penalties: they would change the policy."""
        model = self._model
        was_training, config = model.training, model.generation_config
        model.eval()
        model.generation_config = GenerationConfig()
        try:
            yield
        finally:
            model.generation_config = config
            model.train(was_training)


class _Rounds(Rounds):
    _rollout: TransformersRollout

    def __init__(self, rollout: Any, seed: int, group_size: int, context: int | None) -> None:
        super().__init__(rollout, seed, group_size)
        self._context, self._pasts = context, defaultdict[Hashable, Past](Past)

    def step(self) -> dict[Hashable, Completion]:
        for key in self._pasts.keys() - {request.key for request in self._requests}:
            del self._pasts[key]  # Only a slow agent misses a round and goes on.
        return super().step()

    def _calls(self, requests: list[Request], alike: float) -> Iterator[tuple[list[Request], int]]:
        """One serves them all, if the context holds the longest prompt and the most room."""
        room = max((request.room for request in requests), default=0)
        if requests and all(len(r.prompt) + room <= (self._context or math.inf) for r in requests):
            return iter([(list(requests), room)])
        return super()._calls(requests, alike)

    def _generate(
        self, members: list[Request], copies: int, sampling: Sampling
    ) -> list[Completion]:
        prompts = [request.prompt for request in members[::copies]]
        rooms = [min(request.room, sampling.max_new_tokens) for request in members]
        pasts = [self._pasts[request.key] for request in members]
        return self._rollout.go_on(prompts, copies, sampling, self._seed, rooms, pasts)


def _batches_by_length(
    prompts: list[list[int]], most: int, new_tokens: int, pads: bool
) -> list[list[int]]:
    """A sequence is padded by at most its own length, or by what a decoding step hardly notices."""
    batches: list[list[int]] = []
    width = 0
    for index in sorted(range(len(prompts)), key=lambda i: -len(prompts[i])):
        length = len(prompts[index])
        allowed = max(length + new_tokens, _FREE_PADDING) if pads else 0
        if not batches or len(batches[-1]) == most or width - length > allowed:
            batches.append([])
            width = length
        batches[-1].append(index)
    return [sorted(batch) for batch in batches]


class _Draw(LogitsProcessor):
    """Draws each token and leaves it as the only choice for greedy `generate`.

    `generate` could sample, but only from the global generator, and it reports log-probs only by
    keeping every step's `[batch, vocabulary]` scores.
    """

    def __init__(self, sampling: Sampling, generator: torch.Generator) -> None:
        self.sampling, self.generator = sampling, generator
        self.logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.sampling.temperature == 0:
            logprobs = scores.float().log_softmax(-1)
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            logprobs = kept_logits(scores, self.sampling).log_softmax(-1)
            # Unlike `multinomial`, the exponential race does not wait for the device.
            arrivals = torch.empty_like(logprobs).exponential_(generator=self.generator)
            tokens = (logprobs.exp() / arrivals.clamp_(min=1e-20)).argmax(-1, keepdim=True)
        self.logprobs.append(logprobs.gather(-1, tokens)[:, 0])
        return torch.full_like(scores, -torch.inf).scatter_(-1, tokens, 0.0)


class _Ended(StoppingCriteria):
    """Whether each sequence has reached its column in `ends`, or a stop string after `start`."""

    def __init__(self, strings: StopStrings | None, start: int, ends: Tensor) -> None:
        self._strings, self._start, self._ends = strings, start, ends

    def __call__(self, input_ids: Tensor, scores: Tensor, **unused: Any) -> Tensor:
        is_full = self._ends <= input_ids.shape[1]
        if self._strings is None:
            return is_full
        tails = input_ids[:, self._start :][:, -self._strings.window :].tolist()
        return is_full | is_full.new_tensor(list(map(self._strings.has_ended, tails)))


def _through_first_stop(
    tokens: list[int], logprobs: list[float], stops: tuple[int, ...]
) -> Completion:
    end = next((index + 1 for index, token in enumerate(tokens) if token in stops), None)
    length = end or len(tokens)
    return Completion(tokens[:length], logprobs[:length], truncated=end is None)
