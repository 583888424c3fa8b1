"""Rollouts through transformers' own `generate`, on the very model being trained."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)
from transformers.cache_utils import DynamicLayer

from fp8lora.rollout.distribution import kept_logits
from fp8lora.rollout.protocol import Completion, Sampling, through_stop_string
from fp8lora.rollout.stops import StopStrings

logger = logging.getLogger(__name__)

# cuDNN builds a plan for each new shape, which takes far longer than the attention itself when
# lengths change with every call.
ANY_SHAPE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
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
        self._shares_prefill = inputs.keys() >= {"position_ids", self._cache_name}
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
        generator = torch.Generator(self._model.device).manual_seed(seed)
        most = max(1, self._max_num_seqs // num_generations)
        groups: dict[int, list[Completion]] = {}
        with torch.no_grad(), sdpa_kernel(ANY_SHAPE_ATTENTION), self._plain_generation():
            for batch in _batches_by_length(prompts, most, sampling.max_new_tokens, self._pads):
                draw = _Draw(sampling, generator)
                drawn = self._generate([prompts[i] for i in batch], num_generations, draw)
                for place, index in enumerate(batch):
                    groups[index] = drawn[place * num_generations : (place + 1) * num_generations]
        return [completion for index in range(len(prompts)) for completion in groups[index]]

    def _generate(self, prompts: list[list[int]], copies: int, draw: "_Draw") -> list[Completion]:
        stops, device = draw.sampling.stop_token_ids, self._model.device
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        shared = copies > 1 and min(map(len, prompts)) > 1
        cache = self._prefill(ids, mask, copies) if shared else {}
        strings = draw.sampling.stop_strings
        sequences = self._model.generate(
            input_ids=ids.repeat_interleave(copies, dim=0),
            attention_mask=mask.repeat_interleave(copies, dim=0),
            generation_config=GenerationConfig(
                max_new_tokens=draw.sampling.max_new_tokens,
                do_sample=False,
                use_cache=True,
                eos_token_id=list(stops) or None,
                pad_token_id=stops[0] if stops else 0,
            ),
            logits_processor=LogitsProcessorList([draw]),
            stopping_criteria=StoppingCriteriaList([_Ended(strings, width)] if strings else []),
            **cache,
            **self._options,
        )
        logprobs = torch.stack(draw.logprobs, dim=1).tolist()
        pairs = zip(sequences[:, width:].tolist(), logprobs, strict=True)
        completions = (_through_first_stop(tokens, values, stops) for tokens, values in pairs)
        return [through_stop_string(completion, draw.sampling) for completion in completions]

    def _prefill(self, ids: Tensor, mask: Tensor, copies: int) -> dict[str, Any]:
        """Runs each prompt, less its last token, once for its whole group, where the cache is only
        keys and values. Returns the inputs with which `generate` goes on from there."""
        if not self._shares_prefill:
            return {}
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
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
        self._shares_prefill = type(cache) is DynamicCache and all(
            type(layer) is DynamicLayer for layer in cache.layers
        )
        if not self._shares_prefill:
            return {}
        cache.batch_repeat_interleave(copies)
        # Given a cache alone, Qwen-VL would take its positions from the batch before.
        return {self._cache_name: cache, "position_ids": positions.repeat_interleave(copies, dim=0)}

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
    """Whether each sequence's new tokens, which begin at `start`, end in a stop string."""

    def __init__(self, strings: StopStrings, start: int) -> None:
        self._strings, self._start = strings, start

    def __call__(self, input_ids: Tensor, scores: Tensor, **unused: Any) -> Tensor:
        tails = input_ids[:, self._start :][:, -self._strings.window :].tolist()
        return torch.tensor(list(map(self._strings.has_ended, tails)), device=input_ids.device)


def _through_first_stop(
    tokens: list[int], logprobs: list[float], stops: tuple[int, ...]
) -> Completion:
    end = next((index + 1 for index, token in enumerate(tokens) if token in stops), None)
    length = end or len(tokens)
    return Completion(tokens[:length], logprobs[:length], truncated=end is None)
