"""The `Stream` protocol on vLLM's engine, which does the scheduling and keeps the cache."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from fp8lora.rollout.drafting.pace import Pace
from fp8lora.rollout.protocol import NOTHING_YET, Completion, Sampling, through_stop_string

PromptCheck = Callable[[Hashable, list[int], Sampling], None]

OWN_REQUEST = {"fp8lora": True}  # It asks for nothing but a `Sampling` and one log-prob a token.

# A step that reads a prompt is padded to whole tiles, and costs the host more than one that only
# decodes. So requests that come while others are decoding join together, at most this often.
STEPS_BETWEEN_PREFILLS = 4

_request_numbers = itertools.count()


class _ChosenLogprobs:
    """Wraps vLLM's record of log-probs, whose ranks and tokens cost the host at every step."""

    def __init__(self, stock: Any, gains: list[int]) -> None:
        self._stock, self._gains = stock, gains
        self.values: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def update_from_output(self, output: Any, step: Any = None, index: int = 0) -> None:
        """`step` has the log-probs of all of a step's outputs, of which this is number `index`."""
        if step is not None:
            self.values += (new := step.slice_request(index).logprobs[:, 0].tolist())
            if new:
                self._gains.append(len(new))


class _Request(NamedTuple):
    key: Hashable
    sampling: Sampling
    logprobs: list[float]

    def completion(self, result: Any) -> Completion:
        [output] = result.outputs
        return Completion(list(output.token_ids), self.logprobs, output.finish_reason == "length")


class EngineStream:
    def __init__(
        self, engine: Any, check: PromptCheck | None, options: dict[str, Any], pace: Pace | None
    ) -> None:
        self._engine, self._check, self._options, self._pace = engine, check, options, pace
        self._gains: list[int] = []  # how many tokens each request has got in this step
        self._queued: dict[Hashable, tuple[list[int], Sampling, int]] = {}
        self._running: dict[str, _Request] = {}
        self._steps_since_prefill = 0

    def __len__(self) -> int:
        return len(self._queued) + len(self._running)

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        if self._check:
            self._check(key, prompt, sampling)
        self._queued[key] = list(prompt), sampling, seed

    def step(self) -> dict[Hashable, Completion]:
        self._steps_since_prefill += 1
        if not self._running or self._steps_since_prefill >= STEPS_BETWEEN_PREFILLS:
            self._admit()
        finished = {}
        self._gains.clear()
        results = self._engine.step()
        if self._pace:
            self._pace.after_step(self._gains)
        most_gained = max(self._gains, default=1)
        for result in results:
            request = self._running[result.request_id]
            if not result.finished:
                # With no tokenizer, vLLM cannot look for stop strings itself.
                strings, ids = request.sampling.stop_strings, result.outputs[0].token_ids
                if not (strings and strings.has_ended(ids, new=most_gained)):
                    continue
                self._engine.abort_request([result.request_id])
            del self._running[result.request_id]
            completion = request.completion(result)
            finished[request.key] = through_stop_string(completion, request.sampling)
        return finished

    def interrupt(self) -> dict[Hashable, Completion]:
        partial = dict.fromkeys(self._queued, NOTHING_YET)
        for state in self._engine.output_processor.request_states.values():
            result = state.make_request_output([], None, FinishReason.LENGTH, None)
            request = self._running[result.request_id]
            partial[request.key] = request.completion(result)
        self._engine.abort_request(list(self._running))
        self._queued.clear()
        self._running.clear()
        return partial

    def _admit(self) -> None:
        for key in self._order_of_admission():
            prompt, sampling, seed = self._queued[key]
            name = f"fp8lora-{next(_request_numbers)}"
            tokens = {"type": "token", "prompt_token_ids": prompt}
            parameters = _parameters(sampling, seed)
            own_name = self._engine.add_request(name, tokens, parameters, **self._options)
            state = self._engine.output_processor.request_states[own_name]
            chosen = _ChosenLogprobs(state.logprobs_processor, self._gains)
            state.logprobs_processor = chosen
            self._running[name] = _Request(key, sampling, chosen.values)
            self._steps_since_prefill = 0
        self._queued.clear()

    def _order_of_admission(self) -> list[Hashable]:
        """A request that forks a recurrent state holds up the queue for two steps, until that state
        is cached. So within each batch's worth, every prompt comes once before any is repeated."""
        config = self._engine.vllm_config
        if not (config.model_config.is_hybrid and config.cache_config.enable_prefix_caching):
            return list(self._queued)
        firsts: dict[tuple[int, ...], Hashable] = {}
        ranks = {
            key: (
                place // config.scheduler_config.max_num_seqs,
                firsts.setdefault(tuple(prompt), key) != key,
            )
            for place, (key, (prompt, _, _)) in enumerate(self._queued.items())
        }
        return sorted(ranks, key=ranks.__getitem__)


def _parameters(sampling: Sampling, seed: int) -> SamplingParams:
    is_watched = sampling.stop_strings is not None
    return SamplingParams(
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=True,  # `stop_token_ids` is the whole list
        seed=seed,
        logprobs=0,
        detokenize=False,
        extra_args=OWN_REQUEST,
        output_kind=RequestOutputKind.CUMULATIVE if is_watched else RequestOutputKind.FINAL_ONLY,
    )
